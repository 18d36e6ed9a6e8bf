"""Turn deprecation warnings from this project into errors. Python imports this file in every test subprocess.

PYTHONWARNINGS cannot express these filters on Python 3.14, where it matches only exact module names.
"""

import warnings

# A warning is attributed to the module that makes the deprecated call. Examples in the docs run as `<string>`.
TEST_MODULE_PATTERN = r"(tests|__main__)\b|<string>|<run_path>"
PROJECT_MODULE_PATTERN = rf"(texpr|benchmarks)\b|{TEST_MODULE_PATTERN}"
FILTERS = [
    *(
        ("error", "", category, PROJECT_MODULE_PATTERN)
        for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning)
    ),
    # Some tests deliberately fork a multithreaded process.
    ("ignore", r"This process .* is multi-threaded, use of fork\(\)", DeprecationWarning, TEST_MODULE_PATTERN),
]

for filter_arguments in FILTERS:
    warnings.filterwarnings(*filter_arguments)
