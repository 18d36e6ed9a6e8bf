"""The DaVinci emulator: parses a listing, runs it on byte-addressed memories, and reports faults by line."""
