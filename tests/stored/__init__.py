"""Data that texpr 0.1.0 wrote, and the definitions that it belongs to. `test_stored_data.py` reads both."""
