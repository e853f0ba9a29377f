"""Measurements with a target of their own, by section of the page. Each takes a `Bench` and yields `Row`s."""

from checks import commands, driver, planning, rebuilding, training

SECTIONS = {
    "Training": (training.finetune, training.collate, training.features, training.follow, training.loader),
    "Building again": (rebuilding.questions, rebuilding.rebuild),
    "Commands": (commands.start_up, commands.workers, commands.verify),
    "The driver": (driver.first_shard, driver.driver, driver.manifest),
    "Millions of samples": (planning.subsets, planning.packing, planning.report),
}
CHECKS = {check.__name__: check for checks in SECTIONS.values() for check in checks}
