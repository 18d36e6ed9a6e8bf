"""Back ends, which translate the loop IR to code for a target."""
