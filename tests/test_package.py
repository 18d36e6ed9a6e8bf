"""The top-level `texpr` namespace."""

import pytest

import texpr as tx


def test_top_level_operator_lookup_suggests_ops_module():
    with pytest.raises(AttributeError, match=r"use tx\.ops\.mean"):
        tx.mean  # noqa: B018
