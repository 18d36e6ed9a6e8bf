"""A deprecation warning from this project's code fails the test that causes it."""

import subprocess
import sys
import warnings

import pytest

WARNING_CATEGORIES = [DeprecationWarning, PendingDeprecationWarning, FutureWarning]
WARNING_SCRIPT_TEMPLATE = (
    "exec('import warnings; warnings.warn(\"deprecated\", {category})', {{'__name__': {module!r}}})"
)


@pytest.mark.parametrize("category", WARNING_CATEGORIES)
@pytest.mark.parametrize("module", ["texpr.codegen.host.jit", "benchmarks.runner", "tests.fuzzing.run", __name__])
def test_project_warning_is_error(category, module):
    with pytest.raises(category):
        exec(WARNING_SCRIPT_TEMPLATE.format(category=category.__name__, module=module))


def test_warning_in_documentation_example_is_error():
    with pytest.raises(DeprecationWarning):
        exec("import warnings; warnings.warn('deprecated', DeprecationWarning)", {})


def test_third_party_warning_is_not_error():
    with warnings.catch_warnings(record=True) as recorded_warnings:
        exec(WARNING_SCRIPT_TEMPLATE.format(category="FutureWarning", module="optuna"))
    assert len(recorded_warnings) == 1


@pytest.mark.parametrize(("module", "exit_status"), [("texpr.tuning.worker", 1), ("__main__", 1), ("optuna", 0)])
def test_only_project_warning_is_error_in_subprocess(module, exit_status):
    script = WARNING_SCRIPT_TEMPLATE.format(category="DeprecationWarning", module=module)
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == exit_status
