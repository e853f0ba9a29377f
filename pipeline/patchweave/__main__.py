from patchweave.cli.main import main

main()
