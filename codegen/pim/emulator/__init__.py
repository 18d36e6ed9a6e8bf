"""The PIM emulator: computes a program's results, detects faults and models its cycle count."""
