"""The DaVinci back end: a compiler to intrinsics for an Ascend 910 style core, and an emulator that runs them."""
