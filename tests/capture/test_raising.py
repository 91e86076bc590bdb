"""Which side of a branch only raises, as read from bytecode."""

import contextlib
import sys

import pytest

from stageplan.capture.tracing.raising import check_at, only_checks_result


class Asked(Exception):
    pass


class Probe:
    def __bool__(self):
        check = check_at(sys._getframe(1))
        raise Asked(check and check.raises_if)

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
    "if x and y: raise ValueError": True,
    "if y and x: raise ValueError": True,
    "assert x or y.isnan().any()\n    return y": False,
    "for _ in range(2):\n        if not x and y > 0 and y < 9: raise ValueError": False,
    "if x:\n        if y: raise ValueError\n    return y": True,
    "if x and y.add_(1): raise ValueError": None,
    "if x and print(y): raise ValueError": None,
    "if x:\n        if y: raise ValueError\n        return 1\n    return 2": None,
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
