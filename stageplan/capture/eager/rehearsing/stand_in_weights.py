"""The made-up weights that rehearsals run on, and which of them a region then takes as operands."""

from torch import nn

from stageplan.capture.eager.invocation import Invocation
from stageplan.capture.eager.layers.lending import LentLayer
from stageplan.capture.eager.layers.usage import weights_by_layer
from stageplan.capture.eager.rehearsing.forms import Forms
from stageplan.capture.eager.rehearsing.rehearsal import Weight
from stageplan.capture.eager.rehearsing.samples import Form
from stageplan.capture.state.trees import Path
from stageplan.modules import layers_of, slots_of_parameters
from stageplan.torch_internals import untraced


class StandInWeights:
    """To be made within the trace."""

    def __init__(self, model: nn.Module) -> None:
        self.traced, slots = dict(model.named_parameters()), slots_of_parameters(model)
        self._layers = list(layers_of(model).values())
        forms = {name: Form.of(parameter) for name, parameter in self.traced.items()}
        with untraced():
            self.made_up = {name: Weight.like(slots[self.traced[name]], form) for name, form in forms.items()}

    def taken_by(self, invocation: Invocation, forms: Forms) -> list[str]:
        """All its modules', since another batch may take other branches, and any others that it has used."""
        own = {p for module in invocation.state.modules.values() for p in module.parameters(recurse=False)}
        return [name for name, parameter in self.traced.items() if parameter in own or name in forms.used_weights]

    def lent_layers(self, invocation: Invocation, forms: Forms, taken: list[str], first: int) -> list[LentLayer]:
        """Only layers of the model itself, and not the experts within one. `first` is the position of the weights."""
        layers = [layer for layer in self._layers if layer in invocation.layers]
        slots = {name: self.made_up[name].slots for name in taken}
        found = weights_by_layer(layers, [run.usage for run in forms.runs], slots)
        return [LentLayer(layer, [first + taken.index(name) for name in names]) for layer, names in found.items()]

    def results_without_gradient(self, forms: Forms, taken: list[str]) -> list[Path]:
        """Such as a mask or a table of rotations, which would be slow to differentiate."""
        if any(self.made_up[name].made_up.requires_grad for name in set(taken) - forms.used_weights):
            return []
        return [path for path, form in forms.tensors.items() if len(form.shape) > 1 and not form.requires_grad]
