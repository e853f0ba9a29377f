"""`patchweave models`"""

import click

from patchweave.cli.flags import print_json
from patchweave.models.catalogue import OTHER_CHECKPOINTS, PROFILES
from patchweave.models.families import FAMILIES


def models_command(as_json: bool) -> None:
    profiles = [{"name": p.name, "context": p.context, "builds": p.builds} for p in PROFILES.values()]
    families = [
        {"family": f.title, "model_types": f.model_types, "profile": name, "video": f.video_processor is not None}
        for name, f in FAMILIES.items()
    ]
    others = {name: [kind for kind in kinds if kind.islower()] for name, kinds in OTHER_CHECKPOINTS.items()}
    if as_json:
        print_json({"families": families, "other_checkpoints": others, "profiles": profiles})
        return
    click.echo("Checkpoints, for --model FOLDER or --model HUB/NAME[@REVISION], by model_type:")
    for family in FAMILIES.values():
        media = "images, video" if family.video_processor else "images"
        click.echo(f"  {family.title:<19} {media:<14} {', '.join(family.model_types)}")
    for name, kinds in others.items():
        click.echo(f"  {'as ' + name:<34} {', '.join(kinds)}")
    click.echo("\nProfiles, for --model NAME, with their windows:")
    for profile in PROFILES.values():
        click.echo(f"  {profile.name:<19} {profile.context:>9,}{'' if profile.builds else '  only counts'}")
