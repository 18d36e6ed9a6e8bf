"""Programs as users write them for `tx.jit`, grouped by field."""

from benchmarks.programs import applications, climate, everyday, finance, genetics, images, physics, search, signals

PROGRAMS_BY_FAMILY = {
    module.__name__.rpartition(".")[2]: {program.name: program for program in module.PROGRAMS}
    for module in (everyday, applications, signals, images, finance, physics, search, climate, genetics)
}
