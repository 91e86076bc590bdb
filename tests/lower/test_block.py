import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

import stageplan as sp
from tests.support.compare import latest_stages
from tests.support.models import Calling, Layer, llama, randn, tokens


def generated(parallel):
    """The code of the rank's distinct blocks."""
    stages = latest_stages(parallel)
    return {call.run.func.__code__ for stage in stages for call in stage._calls}


def test_a_rank_lowers_only_its_own_blocks_and_runs_them_on_plain_tensors(ranks):
    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if str(func) == "aten.linear.default":
                linears.append(any(isinstance(arg, DTensor) for arg in args))
            return func(*args, **(kwargs or {}))

    def case():
        layout = sp.Layout(cuts=["model.layers.3"], tp=2, microbatches=1, split_weights=True)
        parallel = sp.parallelize(llama(4), tokens(), layout=layout)
        with Spy():
            parallel.step(tokens())
        return linears, len(generated(parallel))

    linears = []
    # Three layers of seven products share one module; then one layer, and the head within its region.
    assert ranks(4).run(case) == [([False] * 21, 2)] * 2 + [([False] * 7, 2)] * 2


def test_names_and_strings_from_the_model_stay_out_of_the_generated_code(ranks):
    name = "x'); raise SystemExit #\n"

    def case():
        model = Calling(
            lambda m, **inputs: torch.einsum("bi,bi->b", getattr(m, name)(inputs[name]), inputs[name]).mean(),
            **{name: Layer()},
        )
        parallel = sp.parallelize(model, {name: randn(4, 8)})
        parallel.step({name: randn(4, 8)})
        return repr([(code.co_names, code.co_consts) for code in generated(parallel)])

    code = ranks(1).run(case)[0]
    assert "einsum" in code
    assert "SystemExit" not in code
    assert "bi,bi" not in code
