"""Infrastructure shared by the emulated accelerators: instruction definitions, checked memories and the report."""
