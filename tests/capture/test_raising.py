"""Which side of a branch only raises, as read from bytecode. It needs no torch, so any Python can run it."""

import contextlib
import sys

import pytest

from stageplan.capture.tracing.raising import only_checks_result, truth_that_raises


class Asked(Exception):
    pass


class Probe:
    def __bool__(self):
        raise Asked(truth_that_raises(sys._getframe(1)))

    def __gt__(self, other):
        return self

    def item(self):
        raise Asked(only_checks_result(sys._getframe(1)))


SOURCES = {
    "if x: raise ValueError": True,
    "if not x: raise ValueError(f'{x!r} {[n for n in range(3)]}')": False,
    "assert x": False,
    "assert not x > 3, 'too large'": True,
    "if x > 3 or y:\n        print(y)\n        raise ValueError": True,
    "if x: return 1\n    raise ValueError": False,
    "for _ in range(2):\n        if x: raise ValueError": True,
    "with contextlib.nullcontext():\n        assert x": False,
    "if x:\n        if y: raise ValueError\n        raise TypeError": True,
    "if x and y: raise ValueError": None,
    "if x: y = 2": None,
    "while x: y += 1": None,
    "if all([x, y]): raise ValueError": None,
    "return 1 if x else 2": None,
    "if x: raise ValueError\n    raise TypeError": None,
    "if x.item() > contextlib.__name__: raise ValueError": True,
    "n = x.item()\n    assert 2 * n < y": True,
    "assert x.item()": True,
    "n = x.item()\n    if n > 3: raise ValueError(n)": True,
    "n = x.item()\n    assert n > 0\n    return n": False,
    "try:\n        if x: raise ValueError\n    except ValueError: y = 2": None,
    "try:\n        with contextlib.nullcontext():\n            assert x\n    except AssertionError: y = 2": None,
    "try:\n        if x: raise ValueError\n    except ValueError: raise TypeError": True,
    "try:\n        assert x\n    finally: y = 2": False,
    "return x.item()": False,
    "if x.item() > 3: y = 2": False,
    "n = x.item()\n    if y: raise ValueError\n    return n": False,
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_side_that_raises(source):
    names = {"contextlib": contextlib}
    exec(f"def function(x, y):\n    {source}", names)
    with pytest.raises(Asked) as asked:
        names["function"](Probe(), 1)
    assert asked.value.args[0] is SOURCES[source]
