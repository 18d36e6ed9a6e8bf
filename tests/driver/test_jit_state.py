"""`jit` and captured state. The reference is the same function, called with NumPy arrays."""

import array
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import operator
import os
import random
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match, create_float32_array
from texpr.driver.jit import specializations

PRELUDE = """
class Record:
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)
"""


@pytest.fixture
def namespace(monkeypatch):
    """Return the globals of a new module, in which `exec` runs source_code code as a notebook does."""
    module = types.ModuleType("notebook")
    config = types.ModuleType("notebook_config")
    for new_module in (module, config):
        monkeypatch.setitem(sys.modules, new_module.__name__, new_module)
    monkeypatch.setenv("NOTEBOOK_SCALE", "2")
    modules = (array, collections, contextlib, contextvars, copy, dataclasses, enum, functools, itertools, logging)
    modules += (ml_dtypes, operator, os, random, sys, threading, types, weakref)
    vars(module).update(
        {imported_module.__name__: imported_module for imported_module in modules}, np=np, tx=tx, config=config
    )
    exec(PRELUDE, vars(module))
    return vars(module)


@pytest.fixture
def trace_log(monkeypatch):
    calls, original_trace_function = [], specializations.Tracer.trace_function
    monkeypatch.setattr(
        specializations.Tracer, "trace_function", lambda *args: calls.append(1) or original_trace_function(*args)
    )
    return calls


def define_function(namespace, setup_code, expression):
    exec(setup_code, namespace)
    if expression:
        exec(f"def f(x): return x * ({expression})", namespace)
    return namespace["f"]


# Each value is (setup_code, expression, change_statement). `expression` is the factor in `f(x)`, or None if
# `setup_code` defines `f`. `change_statement` modifies the factor.
STATE_CHANGES = {
    "global": ("S = 2.0", "S", "S = 3.0"),
    "sign of zero": ("S = 0.0", "float(np.copysign(1, S))", "S = -0.0"),
    "shadowed builtin": ("", "abs(-2)", "abs = lambda v: 3"),
    "globals()": ("S = 2", "globals()['S']", "S = 3"),
    "eval": ("S = 2", "eval('S + 1')", "S = 3"),
    "closure": (
        "def create_closure(s):\n def set_scale(v):\n  nonlocal s; s = v\n return (lambda x: x * s), set_scale\n"
        "f, set_scale = create_closure(2)",
        None,
        "set_scale(3)",
    ),
    "closure of a nested lambda": (
        "def create_closure(s): return lambda x: x * (lambda: s)()\nf = create_closure(2)",
        None,
        "f.__closure__[0].cell_contents = 3",
    ),
    "default": ("def f(x, s=2): return x * s", None, "f.__defaults__ = (3,)"),
    "mutable default": ("L = [2]\ndef f(x, s=L): return x * s[0]", None, "L[0] = 3"),
    "keyword default": ("def f(x, *, s=2): return x * s", None, "f.__kwdefaults__['s'] = 3"),
    "code": ("def g(): return 2", "g()", "g.__code__ = (lambda: 3).__code__"),
    "function attribute": ("def g(): pass\ng.s = 2", "g.s", "g.s = 3"),
    "attribute": ("o = Record(a=Record(s=2))", "o.a.s", "o.a.s = 3"),
    "outer attribute": ("o = Record(a=Record(s=2))", "o.a.s", "o.a = Record(s=3)"),
    "replaced __dict__": ("o = Record(s=2)", "o.s", "o.__dict__ = {'s': 3}"),
    "replaced __class__": ("class A: s = 2\nclass B: s = 3\no = A()", "o.s", "o.__class__ = B"),
    "slot": ("class C: __slots__ = 's',\no = C(); o.s = 2", "o.s", "o.s = 3"),
    "empty slot": ("class C: __slots__ = 's',\no = C()", "getattr(o, 's', 2)", "o.s = 3"),
    "property": ("class C(Record): p = property(lambda self: self.s + 1)\no = C(s=2)", "o.p", "o.s = 3"),
    "class attribute": ("class B: s = 2\nclass C(B): pass\no = C()", "o.s", "B.s = 3"),
    "class attribute shadowed by a subclass": ("class B: s = 2\nclass C(B): pass\no = C()", "o.s", "C.s = 3"),
    "class attribute shadowed by the instance": ("class C: s = 2\no = C()", "o.s", "o.s = 3"),
    "class attribute of a temporary": ("class C: s = 2", "C().s", "C.s = 3"),
    "type()": ("class C: s = 2\no = C()", "type(o).s", "C.s = 3"),
    "classmethod": ("class C:\n s = 2\n @classmethod\n def g(cls): return cls.s", "C.g()", "C.s = 3"),
    "staticmethod": ("S = 2\nclass C: g = staticmethod(lambda: S)\no = C()", "o.g()", "S = 3"),
    "super": (
        "class B:\n def g(self): return 2\nclass C(B):\n def g(self): return super().g()\no = C()",
        "o.g()",
        "B.g = lambda self: 3",
    ),
    "descriptor": (
        "class D(Record):\n def __get__(self, *_): return self.s\nd = D(s=2)\nclass C: p = d\no = C()",
        "o.p",
        "d.s = 3",
    ),
    "__getattr__": (
        "class C(Record):\n def __getattr__(self, name): return self.d[name]\no = C(d={'s': 2})",
        "o.s",
        "o.d['s'] = 3",
    ),
    "__getattribute__": (
        "class C(Record):\n def __getattribute__(self, name): return object.__getattribute__(self, 't')\no = C(t=2)",
        "o.s",
        "o.t = 3",
    ),
    "attribute dictionary": ("class D(dict): __getattr__ = dict.__getitem__\no = D(s=2)", "o.s", "o['s'] = 3"),
    "module attribute": ("config.S = 2", "config.S", "config.S = 3"),
    "local import": ("config.S = 2\ndef f(x):\n import notebook_config as c\n return x * c.S", None, "config.S = 3"),
    "module returned by a helper": (
        "config.S = 2\ndef g():\n import notebook_config as c\n return c",
        "g().S",
        "config.S = 3",
    ),
    "import_module": ("import importlib\nconfig.S = 2", "importlib.import_module('notebook_config').S", "config.S = 3"),
    "__import__": ("config.S = 2", "__import__('notebook_config').S", "config.S = 3"),
    "local from import": (
        "config.S = 2\ndef f(x):\n from notebook_config import S\n return x * S",
        None,
        "config.S = 3",
    ),
    "sys.modules": ("config.S = 2", "sys.modules['notebook_config'].S", "config.S = 3"),
    "getattr": ("o = Record(s1=2)", "getattr(o, 'S1'.lower())", "o.s1 = 3"),
    "getattr of a module": ("config.s1 = 2", "getattr(config, 'S1'.lower())", "config.s1 = 3"),
    "getattr default": ("o = Record(); get_value = lambda: o", "getattr(get_value(), 's', 2)", "o.s = 3"),
    "hasattr": ("o = Record()", "hasattr(o, 's') + 1", "o.s = 3"),
    "vars": ("o = Record(s=2)", "vars(o)['s']", "o.s = 3"),
    "attrgetter": ("o = Record(s=2)", "sum(map(operator.attrgetter('s'), [o]))", "o.s = 3"),
    "getattr as a callback": ("o = Record(s=2)", "sum(map(getattr, [o], 's'))", "o.s = 3"),
    "class body": (
        "def create_closure(s):\n def f(x):\n  class C: t = s\n  return x * C.t\n return f\nf = create_closure(2)",
        None,
        "f.__closure__[0].cell_contents = 3",
    ),
    "str.format": ("o = Record(s=2)", "int('{0.s}'.format(o))", "o.s = 3"),
    "deepcopy": ("o = Record(s=[2])", "copy.deepcopy(o).s[0]", "o.s[0] = 3"),
    "asdict": ("o = dataclasses.make_dataclass('C', 's')(2)", "dataclasses.asdict(o)['s']", "o.s = 3"),
    "replace": ("o = dataclasses.make_dataclass('C', 'st')(2, 0)", "dataclasses.replace(o, t=1).s", "o.s = 3"),
    "match": ("o = Record(s=2)\ndef f(x):\n match o:\n  case Record(s=s): return x * s", None, "o.s = 3"),
    "namespace": ("o = types.SimpleNamespace(s=2)", "o.s", "o.s = 3"),
    "thread-local": ("o = threading.local(); o.s = 2", "o.s", "o.s = 3"),
    "context variable": ("v = contextvars.ContextVar('v'); v.set(2)", "v.get()", "v.set(3)"),
    "weak reference": ("o = Record(s=2); r = weakref.ref(o)", "r().s", "o.s = 3"),
    "weak proxy": ("o = Record(s=2); r = weakref.proxy(o)", "r.s", "o.s = 3"),
    "environment": ("", "int(os.getenv('NOTEBOOK_SCALE'))", "os.environ['NOTEBOOK_SCALE'] = '3'"),
    "enum": ("E = enum.Enum('E', 'A B'); e = E.A", "e.value", "e = E.B"),
    "result of a call": ("o = Record(s=2); get_value = lambda: o", "get_value().s", "o.s = 3"),
    "conditional": ("o = Record(s=2)", "(None or o).s", "o.s = 3"),
    "attribute of a temporary": ("o = Record(s=[2])", "Record(inner=o).inner.s[0]", "o.s[0] = 3"),
    "list item": ("L = [1, 2]", "L[-1]", "L.append(3)"),
    "list length": ("L = [1, 2]", "len(L)", "L.append(3)"),
    "list slice": ("L = [1, 2]", "sum(L[1:])", "L[1] = 3"),
    "objects in a list": ("L = [Record(s=2)]", "sum(o.s for o in L)", "L[0].s = 3"),
    "enumerate": ("L = [[2]]", "sum([v[i] for i, v in enumerate(L)])", "L[0][0] = 3"),
    "list in a tuple": ("T = ([2],)", "sum(*T)", "T[0][0] = 3"),
    "named tuple": ("T = collections.namedtuple('T', 'a')([2])", "T.a[0]", "T.a[0] = 3"),
    "variadic arguments": ("L = [2]\ndef g(*a): return sum(map(sum, a))", "g(L)", "L[0] = 3"),
    "variadic keywords": ("L = [2]\ndef g(**k): return sum(map(sum, k.values()))", "g(a=L)", "L[0] = 3"),
    "dict item": ("D = {'a': {'s': 2}}", "D['a']['s']", "D['a']['s'] = 3"),
    "dict.get": ("D = {}", "D.get('s', 2)", "D['s'] = 3"),
    "dict membership": ("D = {}", "('s' in D) + 1", "D['s'] = 3"),
    "KeyError": ("D = {}\ndef f(x):\n try: return x * D['s']\n except KeyError: return x * 2", None, "D['s'] = 3"),
    "dict values": ("D = {'s': 2}", "sum(D.values())", "D['t'] = 3"),
    "dict view": ("D = {'s': 2}; V = D.values()", "sum(V)", "D['t'] = 3"),
    "unpacked dict": ("D = {'s': 2}", "(lambda s: s)(**D)", "D['s'] = 3"),
    "mapping proxy": ("D = {'s': 2}; P = types.MappingProxyType(D)", "P['s']", "D['s'] = 3"),
    "OrderedDict": ("D = collections.OrderedDict(a=2, b=3)", "next(iter(D.values()))", "D.move_to_end('a')"),
    "defaultdict": ("D = collections.defaultdict(lambda: 2)", "D['s']", "D['s'] = 3"),
    "ChainMap": ("D = {'s': 2}; C = collections.ChainMap({}, D)", "C['s']", "D['s'] = 3"),
    "deque": ("Q = collections.deque([2])", "Q[0]", "Q.appendleft(3)"),
    "set": ("S = {2}", "max(S)", "S.add(3)"),
    "bytearray": ("B = bytearray([2])", "B[0]", "B[0] = 3"),
    "array.array": ("A = array.array('i', [2])", "A[0]", "A[0] = 3"),
    "helper": ("S = 2\ndef g(): return S", "g()", "S = 3"),
    "redefined helper": ("def g(): return 2", "g()", "def g(): return 3"),
    "generator helper": ("S = 2\ndef g(): yield 1; yield S", "sum(g())", "S = 3"),
    "context manager": (
        "S = 2\n@contextlib.contextmanager\ndef g(): yield S\ndef f(x):\n with g() as s: return x * s",
        None,
        "S = 3",
    ),
    "singledispatch": (
        "def create_closure(s): return lambda v: s\nh = create_closure(2); g = functools.singledispatch(h)",
        "g(1)",
        "h.__closure__[0].cell_contents = 3",
    ),
    "cached helper": ("get_value = functools.cache(lambda: Record(s=2))", "get_value().s", "get_value().s = 3"),
    "cleared cache": (
        "S = 2; get_value = functools.lru_cache(lambda: S); get_value()",
        "get_value()",
        "S = 3; get_value.cache_clear()",
    ),
    "redefined method": ("class C:\n def g(self): return 2\no = C()", "o.g()", "C.g = lambda self: 3"),
    "bound method": ("class C(Record):\n def g(self, x): return x * self.s\no = C(s=2); f = o.g", None, "o.s = 3"),
    "callable object": ("class C(Record):\n def __call__(self, x): return x * self.s\nf = C(s=2)", None, "f.s = 3"),
    "redefined __call__": ("class C:\n def __call__(self): return 2\no = C()", "o()", "C.__call__ = lambda self: 3"),
    "partial": ("o = Record(s=2); f = functools.partial(lambda o, x: x * o.s, o)", None, "o.s = 3"),
    "partial keyword": ("g = functools.partial(lambda s: s, s=2)", "g()", "g.keywords['s'] = 3"),
    "jit helper": ("S = 2; g = tx.jit(lambda x: x * S)\ndef f(x): return g(x) + 1", None, "S = 3"),
    "jit helper called with arrays": ("S = 2; g = tx.jit(lambda x: x * S); W = np.ones(3, 'f'); g(W)", "g(W)", "S = 3"),
    "many names": (
        "".join(f"S{index} = 0\n" for index in range(300)),
        " + ".join(f"S{index}" for index in range(300)),
        "S299 = 3",
    ),
    "array": ("W = np.ones(3, 'f')", "W", "W[1] = 3"),
    "rebound array": ("W = np.ones(3, 'f')", "W", "W = W * 3"),
    "array element": ("W = np.ones((9, 3), 'f')", "W[4, 1]", "W[4, 1] = 3"),
    "array row": ("W = np.ones((9, 3), 'f')", "W[4]", "W[4, 1] = 3"),
    "array method": ("W = np.ones(9, 'f')", "W.sum()", "W[4] = 3"),
    "array function": ("W = np.ones((9, 3), 'f')", "np.mean(W.T, 1)", "W[4] = 3"),
    "strided array": ("B = np.ones(6, 'f'); W = B[::-2]", "W", "B[1] = 3"),
    "bfloat16 array": ("W = np.ones(3, ml_dtypes.bfloat16)", "W.astype('f')", "W[1] = 3"),
    "record": ("W = np.ones(2, [('s', 'f')]); R = W[0]", "R['s']", "W['s'] = 3"),
    "object array": ("W = np.array([Record(s=2)])", "W[0].s", "W[0].s = 3"),
    "arrays in a list": ("L = [np.ones(3, 'f')]", "np.stack(L)[0]", "L[0][1] = 3"),
    "mask": ("W = np.ma.array(np.ones(3, 'f'), mask=[0, 0, 0])", "W.filled(3)", "W[1] = np.ma.masked"),
    "NumPy scalar": ("S = np.float32(2)", "S", "S = np.float32(3)"),
    "value that the trace stores": ("o = Record(s=2)\ndef f(x):\n o.t = o.s + 1\n return x * o.t", None, "o.s = 3"),
    "value that the trace appends": (
        "S = 2; L = []\ndef f(x):\n L.clear(); L.append(S)\n return x * sum(L)",
        None,
        "S = 3",
    ),
}


@pytest.mark.parametrize("case_name", STATE_CHANGES)
def test_call_reflects_changed_state(case_name, namespace, trace_log):
    setup_code, expression, change_statement = STATE_CHANGES[case_name]
    function, x = define_function(namespace, setup_code, expression), create_float32_array([1, 2, 3])
    jit_function = tx.jit(function)
    jit_function(x)
    assert_arrays_match(original_result := jit_function(x), function(x))
    trace_count = len(trace_log)
    assert_arrays_match(jit_function(x), original_result)
    assert len(trace_log) == trace_count
    exec(change_statement, namespace)
    assert_arrays_match(updated_result := jit_function(x), function(x))
    assert not np.array_equal(original_result, updated_result)


# Each value has the format of `STATE_CHANGES`, but `change_statement` does not affect the result of `f`.
UNRELATED_CHANGES = {
    "global": ("S = 2; T = 0", "S", "T += 1"),
    "equal value": ("S = 2.5, 'a'", "S[0]", "S = float('2.5'), 'a'"),
    "attribute": ("o = Record(s=2, step=0, data=np.ones(9))", "o.s", "o.step += 1; o.data[0] = 2; o.new_attribute = 1"),
    "attribute of another object": ("o = Record(s=2, t=Record(s=1, u=1))", "o.s + o.t.u", "o.t.s += 1"),
    "attribute of an object with a method": (
        "class C(Record):\n def g(self, k): return self.s * k[0]\no = C(s=2, step=0)",
        "o.g([1]) + isinstance(o, collections.abc.Sized)",
        "o.step += 1",
    ),
    "attribute in a list": ("L = [Record(s=2, step=0)]", "sum(o.s for o in L)", "L[0].step += 1"),
    "computed name": ("o = Record(s1=2, step=0); i = 0", "getattr(o, f's{i + 1}')", "o.step += 1"),
    "namespace": ("o = types.SimpleNamespace(s=2, step=0); g = lambda o: o.s", "g(o)", "o.step += 1"),
    "dict item": ("D = {'s': 2, 'step': 0}; g = lambda d: d['s']", "g(D) + D.get('t', 1)", "D['step'] += 1"),
    "list item": ("L = [2, 0]", "L[0]", "L[1] += 1"),
    "array row": ("W = np.ones((9, 3), 'f')", "W[4]", "W[5] = 2"),
    "array contents": ("W = np.ones((9, 3), 'f')", "W.shape[0]", "W[5] = 2"),
    "global with a local named tuple": ("T = 0", "collections.namedtuple('C', 's')(2).s", "T += 1"),
    "branch not taken": ("S = 2; T = 0", "S if S else T", "T += 1"),
    "print": ("o = Record(step=0)", "print(f'step {o.step}', o.step) or 2", "o.step += 1"),
    "logger": (
        "o = Record(step=0, log=logging.getLogger('notebook'))\ndef f(x):\n o.log.error('%d', o.step)\n return x * 2",
        None,
        "o.step += 1; o.log.error('called')",
    ),
}


@pytest.mark.parametrize("case_name", UNRELATED_CHANGES)
def test_unrelated_change_causes_no_trace(case_name, namespace, trace_log):
    setup_code, expression, change_statement = UNRELATED_CHANGES[case_name]
    function, x = define_function(namespace, setup_code, expression), create_float32_array([1, 2, 3])
    jit_function = tx.jit(function)
    jit_function(x)
    exec(change_statement, namespace)
    assert_arrays_match(jit_function(x), function(x))
    assert len(trace_log) == 1


@pytest.mark.parametrize(
    ("setup_code", "statement"),
    [
        ("c = []", "c.append(x.shape)"),
        ("c = []", "_ = c.append(1) or 2"),
        ("c = []", "{scope} c; c += [1]"),
        ("c = set()", "c.add(x.shape)"),
        ("c = 0", "{scope} c; c += 1"),
        ("c = 0", "{scope} c; c = c + 1; print('trace', c)"),
        ("c = [0]", "c[0] += 1"),
        ("c = {'n': 0}", "c['n'] += 1"),
        ("c = {}", "c['n'] = c.get('n', 0) + 1"),
        ("c = collections.Counter()", "c['n'] += 1"),
        ("c = collections.Counter()", "c[x.shape] += 1"),
        ("c = Record(n=0)", "c.n += 1"),
        ("c = Record()", "c.last_input = x; _ = c.last_input + 1"),
        ("c = type('C', (Record,), {'__setattr__': lambda *args: object.__setattr__(*args)})(n=0)", "c.n += 1"),
        ("c = Record(log=[])", "c.log.append(x)"),
        ("c = type('C', (), {'n': 0})", "c.n += 1"),
        ("c = itertools.count()", "next(c)"),
    ],
)
@pytest.mark.parametrize("scope", ["global", "nonlocal"])
def test_side_effect_of_trace_causes_no_further_trace(setup_code, statement, scope, namespace, trace_log):
    lines = [setup_code, "def f(x):", " " + statement.format(scope=scope), " return x * 2"]
    if scope == "nonlocal":
        lines = ["def create_closure():", *(" " + line for line in lines), " return f", "f = create_closure()"]
    jit_function = tx.jit(define_function(namespace, "\n".join(lines), None))
    for length in (3, 3, 2, 3, 2):
        assert_arrays_match(jit_function(np.ones(length, "float32")), np.full(length, 2, "float32"))
    assert len(trace_log) == 2


@pytest.mark.parametrize(
    "source_code",
    [
        "o = Record(t=0)\ndef f(x):\n o.t += 1\n return x * o.t",
        "L = [3, 2, 1]\ndef f(x): return x * L.pop()",
        "c = itertools.count(1)\ndef f(x): return x * next(c)",
        "W = np.zeros(3, 'f')\ndef f(x):\n global W; W += 1\n return x * W",
    ],
)
def test_state_that_the_function_changes_and_reads_is_current(source_code, namespace):
    jit_function = tx.jit(define_function(namespace, source_code, None))
    assert [jit_function(create_float32_array([1, 1, 1]))[0] for _ in range(3)] == [1, 2, 3]


def test_state_that_another_thread_reads_is_current():
    with ThreadPoolExecutor(1) as pool:
        jit_function = tx.jit(lambda x: x * pool.submit(lambda: scale).result())
        for scale in (2, 2, 3):
            assert jit_function(create_float32_array([1]))[0] == scale


def test_deleted_state_raises_as_in_python(namespace):
    jit_function = tx.jit(define_function(namespace, "S = 2", "S"))
    jit_function(create_float32_array([1]))
    del namespace["S"]
    with pytest.raises(NameError):
        jit_function(create_float32_array([1]))


def test_method_reads_attributes_of_each_instance():
    @dataclasses.dataclass
    class Layer:
        scale: float
        weights: np.ndarray

        @tx.jit
        def apply_weights(self, x):
            return tx.compute(x.shape, lambda i: x[i] * self.scale) + self.weights

    x, layer_a, layer_b = (
        create_float32_array([1, 2]),
        Layer(2.0, create_float32_array([0, 0])),
        Layer(4.0, create_float32_array([1, 1])),
    )
    assert [layer.apply_weights(x).tolist() for layer in (layer_a, layer_b)] == [[2, 4], [5, 9]]
    layer_a.scale, layer_b.weights[0] = 3.0, 10
    assert [layer.apply_weights(x).tolist() for layer in (layer_a, layer_b)] == [[3, 6], [14, 9]]


def test_captured_value_is_compared_by_type():
    jit_function, x = tx.jit(lambda x: x * scale), np.int8([100])
    for scale in (2, 2.0, True, np.int16(2), 2):
        np.testing.assert_array_equal(jit_function(x), x * scale)


def test_previous_value_reuses_its_kernel(trace_log):
    weights, x = create_float32_array([1, 1]), create_float32_array([1, 2])
    jit_function = tx.jit(lambda x: x * options["scale"] + weights)
    options, kernels = {}, []
    for options["scale"], weights[0] in [(2, 1), (3, 1), (2, 5)] * 2:
        assert_arrays_match(jit_function(x), x * options["scale"] + weights)
        kernels.append(jit_function.kernel(x))
    assert kernels[:3] == kernels[3:] and len(trace_log) == 3
    options = dict(options)  # Rebind `options` to a distinct dict with equal contents.
    assert jit_function.kernel(x) is kernels[2]


def test_kernels_for_previous_array_contents_are_released(monkeypatch):
    monkeypatch.setattr(specializations, "MAX_INACTIVE_JIT_BYTES", 16_000)
    weights, x = np.zeros(1000, "float32"), np.ones(1000, "float32")
    jit_function, kernels = tx.jit(lambda x: x + weights), []
    for weights[0] in range(6):
        assert jit_function(x)[0] == weights[0] + 1
        kernels.append(weakref.ref(jit_function.kernel(x)))
    gc.collect()
    assert [kernel() is not None for kernel in kernels] == [False] * 3 + [True] * 3


def test_constant_is_frozen_only_if_created_outside_trace():
    data, x = create_float32_array([1, 2]), create_float32_array([1, 1])
    outer_constant = tx.constant(data)
    jit_function = tx.jit(lambda x: (x * outer_constant, x * tx.constant(data)))
    jit_function(x)
    data[0] = 5
    assert_arrays_match(jit_function(x), (create_float32_array([1, 2]), create_float32_array([5, 2])))


def test_captured_torch_tensors_are_refreshed(trace_log):
    torch = pytest.importorskip("torch")
    layer, bias, x = torch.nn.Linear(3, 3), torch.ones(3), create_float32_array([1, 2, 3])
    jit_function = tx.jit(lambda x: x @ layer.weight.detach().numpy() + tx.constant(bias))
    for mutate_state in (lambda: None, lambda: None, lambda: bias.mul_(2), lambda: layer.weight.data.add_(1)):
        mutate_state()
        assert_arrays_match(jit_function(x), x @ layer.weight.detach().numpy() + bias.numpy(), 1e-5)
    assert len(trace_log) == 3
    for generate_samples in (lambda: torch.randn(3), lambda: torch.empty(3).normal_()):
        with pytest.raises(tx.DefinitionError, match="draws random numbers"):
            tx.jit(lambda x, generate_samples: x * generate_samples().numpy())(x, generate_samples)


def test_captured_protobuf_fields_are_refreshed():
    attribute = pytest.importorskip("onnx").AttributeProto()
    jit_function = tx.jit(lambda x: x * attribute.f)
    for attribute.f in (2, 3):
        assert jit_function(create_float32_array([1]))[0] == attribute.f


def test_captured_masked_array_is_rejected():
    masked_array = np.ma.array(create_float32_array([1, 2]), mask=[True, False])
    with pytest.raises(tx.Error, match="masked array"):
        tx.jit(lambda x: x * masked_array)(create_float32_array([1, 1]))


@pytest.mark.parametrize(
    "expression",
    [
        "np.random.rand(3)",
        "np.random.normal(size=3)",
        "rng.random(3)",
        "Record(rng=rng).rng.integers(5)",
        "np.random.default_rng().normal(*[0, 1])",
        "np.random.default_rng(0).permutation(3)",
        "np.random.RandomState().randn(3)",
        "rng.bit_generator.random_raw()",
        "generate_samples()",
        "sum(map(rng.normal, [0]))",
        "functools.partial(rng.normal, 0)()",
        "random.random()",
        "random.Random().choice([1, 2])",
        "random.SystemRandom().random()",
    ],
)
def test_random_number_generation_is_rejected(expression, namespace):
    function = define_function(namespace, "rng = np.random.default_rng(0); generate_samples = rng.random", expression)
    with pytest.raises(tx.DefinitionError, match="draws random numbers"):
        tx.jit(function)(create_float32_array([1, 2, 3]))


def test_unused_random_generator_is_accepted(namespace):
    setup_code = "o = Record(rng=np.random.default_rng(0), s=2); D = {'a': np.random.rand}"
    assert_arrays_match(
        tx.jit(define_function(namespace, setup_code, "o.s * len(list(D))"))(create_float32_array([1])),
        create_float32_array([2]),
    )


def test_monitoring_is_disabled_after_trace():
    with pytest.raises(ZeroDivisionError):
        tx.jit(lambda x: x * (1 // 0))(create_float32_array([1]))
    (tool_id,) = (tool_id for tool_id in range(6) if sys.monitoring.get_tool(tool_id) == "texpr")
    assert sys.monitoring.get_events(tool_id) == 0
