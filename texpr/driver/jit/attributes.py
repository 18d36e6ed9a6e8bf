"""Models Python's attribute lookup as reads of the dictionaries and slots that it searches."""

import os
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType, MemberDescriptorType, ModuleType, WrapperDescriptorType

from texpr.driver.jit.guards import MISSING, create_attribute_guard, get_attribute, is_same_value
from texpr.driver.jit.keys import has_type, is_builtin_class
from texpr.driver.jit.origins import Origin, classify_class, classify_namespace
from texpr.driver.jit.state import UNKNOWN, CapturedState, Operand, Read


class AttributeRecorder:
    def __init__(self, state: CapturedState) -> None:
        self._state = state
        self._class_namespaces: dict[int, tuple[type, Mapping[str, object]]] = {}
        self._visited_object_counts: dict[Hashable, int] = {}
        self.imported_module_names: set[str] = set()
        """The names of the modules that calls such as `importlib.import_module` have returned."""

    def read_attribute(self, owner: object, name: str) -> Operand:
        """Record `owner.name`. If Python code computes the attribute, that code is monitored as it runs."""
        if owner is UNKNOWN:
            self._read_attribute_of_all_objects(name)
            return Operand()
        if classify_class(type(owner)) is Origin.OPAQUE:
            return Operand()
        result = self._look_up_attribute(owner, name)
        if isinstance(_find_class_attribute(type(owner), "__getattribute__"), FunctionType):
            self._state.use_value(result.value)
            return Operand(UNKNOWN, result.reads)
        if result.value is MISSING:
            if (getattr_method := _find_class_attribute(type(owner), "__getattr__")) is not MISSING:
                if not isinstance(getattr_method, FunctionType):  # An example is `__getattr__ = dict.__getitem__`.
                    self._state.use_value(owner)
            elif issubclass(type(owner), ModuleType):
                self._read_instance_attribute(owner, "__getattr__")  # This captures the function and its closure.
            return Operand(UNKNOWN, result.reads)
        return result

    def read_super_attribute(self, name: str) -> None:
        """Record `super().name`, which may come from any captured class."""
        for owner in self._iterate_new_objects(("class", name)):
            if has_type(owner, type) and name in vars(owner):
                self._state.consume_operands(self.read_attribute(owner, name))

    def _read_attribute_of_all_objects(self, name: str) -> None:
        """Record a read of the attribute `name` of an unknown object, which may be any captured object."""
        for module_name in self.imported_module_names:
            self._state.capture_object(sys.modules.get(module_name))
        for owner in self._iterate_new_objects(name):
            if _has_mutable_attributes(owner) and _has_attribute(owner, name):
                self._state.consume_operands(self.read_attribute(owner, name))

    def _iterate_new_objects(self, search_key: Hashable) -> Iterator[object]:
        """Yield the captured objects not yet visited for `search_key`, including those captured during iteration."""
        while (index := self._visited_object_counts.get(search_key, 0)) < len(self._state.objects):
            self._visited_object_counts[search_key] = index + 1
            yield self._state.objects[index]

    def expose_all_objects(self) -> None:
        for owner in self._iterate_new_objects(None):
            if not issubclass(type(owner), (ModuleType, dict)) and owner is not os.environ:
                self.expose_attributes(owner)

    def write_attribute(self, owner: object, name: str, reads: tuple[Read, ...]) -> None:
        """Record `owner.name = value`, where `value` depends on `reads`."""
        descriptor = _find_class_attribute(type(owner), name)
        if not self._state.is_captured(owner):
            self._state.commit_reads(reads)
        elif isinstance(_find_class_attribute(type(owner), "__setattr__"), FunctionType):
            # The method may store the value anywhere, so only reads of `owner.name` itself remain uncommitted.
            instance_reads = self._read_instance_attribute(owner, name).reads
            self._state.commit_reads(read for read in reads if read not in instance_reads)
        elif isinstance(descriptor, MemberDescriptorType):
            self.read_builtin_attribute(owner, name)
            self._state.record_write((id(owner), "attribute", name), reads)
        elif not _is_data_descriptor(descriptor) and (namespace := self._read_namespace(owner)).value is not UNKNOWN:
            self._state.write_item(namespace.value, name, reads + namespace.reads)
        else:
            self._state.consume_operands(Operand(UNKNOWN, reads), self.read_attribute(owner, name))

    def expose_attributes(self, owner: object) -> None:
        """Record that C code may read any attribute of `owner`."""
        self._state.use_value(owner)
        if not self._state.is_captured(owner) or not _has_mutable_attributes(owner):
            return
        self._state.consume_operands(self._read_namespace(owner))
        for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
            if not is_builtin_class(cls) and classify_class(cls) is Origin.USER:
                for name in [name for name in vars(cls) if not name.startswith("__")]:
                    self._state.consume_operands(self.read_attribute(owner, name))

    def get_class_namespace(self, cls: type) -> Mapping[str, object]:
        """Return a cached proxy of the dictionary of `cls`, since each `vars(cls)` call creates a new proxy."""
        namespace = self._class_namespaces.setdefault(id(cls), (cls, vars(cls)))[1]
        if self._state.is_captured(cls):
            self._state.capture_object(namespace)
        return namespace

    def read_builtin_attribute(self, owner: object, name: str) -> Operand:
        """Record the read of a slot, or of another attribute that C code provides."""
        if self._state.is_captured(owner):
            try:
                value = get_attribute(owner, name)
                # `is_stored` is true for `array.shape`, and false for `array.T`, which creates a new object.
                is_stored = is_same_value(get_attribute(owner, name), value)
            except Exception:  # The traced code is about to raise the same exception.
                is_stored = False
            if is_stored:
                create_guard = partial(create_attribute_guard, owner, name, value)
                return self._state.record_read((id(owner), "attribute", name), value, create_guard)
        (self.expose_attributes if isinstance(owner, type) else self._state.use_value)(owner)
        return Operand()

    def _look_up_attribute(self, owner: object, name: str) -> Operand:
        cls = type(owner)
        if not _is_data_descriptor(_find_class_attribute(cls, name)):
            instance_attribute = (
                self._search_classes(owner.__mro__, name)
                if has_type(owner, type)
                else self._read_instance_attribute(owner, name)
            )
            if instance_attribute.value is not MISSING:
                return (
                    self._bind_descriptor(instance_attribute, None, owner)
                    if has_type(owner, type)
                    else instance_attribute
                )
            class_attribute = self._read_class_attribute(owner, name)
            return Operand(class_attribute.value, instance_attribute.reads + class_attribute.reads)
        return self._read_class_attribute(owner, name)

    def _read_instance_attribute(self, owner: object, name: str) -> Operand:
        namespace = self._read_namespace(owner)
        if namespace.value is UNKNOWN:
            return Operand(MISSING)
        item = self._state.read_item(namespace.value, name)
        return Operand(item.value, namespace.reads + item.reads)

    def _read_namespace(self, owner: object) -> Operand:
        """Record the read of `owner.__dict__`. The value is `UNKNOWN` if `owner` has no `__dict__`."""
        if has_type(owner, type):
            return Operand(self.get_class_namespace(owner))
        if issubclass(type(owner), ModuleType):
            if classify_namespace(module_namespace := _get_module_namespace(owner)) is not Origin.OPAQUE:
                self._state.capture_object(module_namespace)
            return Operand(module_namespace)
        if not isinstance(namespace := get_attribute(owner, "__dict__"), dict):
            return Operand()
        return self.read_builtin_attribute(owner, "__dict__") if self._state.is_captured(owner) else Operand(namespace)

    def _read_class_attribute(self, owner: object, name: str) -> Operand:
        cls = type(owner)
        class_attribute = self._search_classes(cls.__mro__, name)
        if class_attribute.reads and self._state.is_captured(owner):
            class_attribute = Operand(
                class_attribute.value, class_attribute.reads + self.read_builtin_attribute(owner, "__class__").reads
            )
        is_builtin_descriptor = _is_data_descriptor(class_attribute.value) and is_builtin_class(
            type(class_attribute.value)
        )
        if (class_attribute.value is MISSING and _has_builtin_lookup(cls)) or (
            is_builtin_descriptor and not isinstance(class_attribute.value, property)
        ):
            builtin_attribute = self.read_builtin_attribute(owner, name)
            return Operand(builtin_attribute.value, class_attribute.reads + builtin_attribute.reads)
        return self._bind_descriptor(class_attribute, owner, cls)

    def _bind_descriptor(self, attribute: Operand, instance: object, cls: type) -> Operand:
        """Apply the descriptor protocol to an attribute of `cls`. `instance` is None if the class itself is read."""
        value = attribute.value
        if _find_class_attribute(type(value), "__get__") is MISSING:
            return attribute
        self._state.use_value(value)
        if is_builtin_class(type(value)) and not _is_data_descriptor(value) and hasattr(value, "__get__"):
            # `value` is an instance method, a class method or a static method.
            return Operand(value.__get__(instance, cls), attribute.reads)
        if not isinstance(value, property):
            self._state.use_value(instance)
        return Operand(UNKNOWN, attribute.reads)

    def _search_classes(self, classes: Iterable[type], name: str) -> Operand:
        reads: tuple[Read, ...] = ()
        for cls in classes:
            if is_builtin_class(cls) or classify_class(cls) is not Origin.USER:
                item = Operand(vars(cls).get(name, MISSING))
            else:
                item = self._state.read_item(self.get_class_namespace(cls), name)
            reads += item.reads
            if item.value is not MISSING:
                return Operand(item.value, reads)
        return Operand(MISSING, reads)


def _get_module_namespace(module: object) -> dict[str, object]:
    namespace = get_attribute(module, "__dict__")
    assert isinstance(namespace, dict)
    return namespace


def _find_class_attribute(cls: type, name: str) -> object:
    for base in cls.__mro__:
        if (value := vars(base).get(name, MISSING)) is not MISSING:
            return value
    return MISSING


def _is_data_descriptor(value: object) -> bool:
    return value is not MISSING and _find_class_attribute(type(value), "__set__") is not MISSING


def _has_builtin_lookup(cls: type) -> bool:
    """Return whether C code may provide attributes that no dictionary holds, as for a `weakref.proxy`."""
    getattribute_method = _find_class_attribute(cls, "__getattribute__")
    return type(getattribute_method) is WrapperDescriptorType and getattribute_method.__objclass__ not in (
        object,
        type,
        ModuleType,
    )


def _has_mutable_attributes(owner: object) -> bool:
    cls = type(owner)
    if has_type(owner, type):
        return not is_builtin_class(owner) and classify_class(owner) is Origin.USER
    if issubclass(cls, ModuleType):
        return classify_namespace(_get_module_namespace(owner)) is Origin.USER
    if is_builtin_class(cls):
        return cls.__module__ != "numpy" and get_attribute(owner, "__dict__") is not MISSING
    return classify_class(cls) is not Origin.OPAQUE


def _has_attribute(owner: object, name: str) -> bool:
    cls = type(owner)
    if _find_class_attribute(cls, name) is not MISSING:
        return True
    if has_type(owner, type):
        return _find_class_attribute(owner, name) is not MISSING
    namespace = get_attribute(owner, "__dict__")
    return (isinstance(namespace, dict) and name in namespace) or _find_class_attribute(
        cls, "__getattr__"
    ) is not MISSING
