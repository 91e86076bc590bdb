"""Decides where each tensor's first value comes from: the model itself, weight files, or an initialiser."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import nn

from stageplan.errors import InputError, StageplanError, described
from stageplan.integrations.names import may_be_missing
from stageplan.integrations.quantised import Quantisation, packings_of
from stageplan.modules import named_tensors
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.state.parameters import Parameters
from stageplan.torch_internals import local, transient_buffers
from stageplan.weights.files import WeightFiles
from stageplan.weights.initialise import Initialiser, initial_values, own_initialiser


class Sources:
    """Made before the search, so that a wrong name or shape is reported at once."""

    def __init__(
        self,
        model: nn.Module,
        weights: str | os.PathLike[str] | None,
        init_fn: Initialiser | None,
        released: Collection[str],
        quantisation: Quantisation,
    ) -> None:
        """`released` names the parameters that gave up their values in an earlier `parallelize`.

        The model's layers are not packed yet, and will be when it is filled.
        """
        self._quantisation = quantisation
        self._model, self._init_fn = model, init_fn
        self._parameters, self._buffers = dict(model.named_parameters()), dict(model.named_buffers())
        self._tensors = named_tensors(model)
        self._meta = {name for name, tensor in self._tensors.items() if tensor.is_meta}
        self._keys: dict[str, str] = {}
        self._grown: dict[str, str] = {}
        """The keys of the parameters that have more rows than are stored."""
        self._lacking_buffers: set[str] = set()
        """Those that the files should have had. Like a missing parameter, each is for `init_fn` to set."""
        self._unloaded = set(released) if weights is None and init_fn is None else set()
        if not self._meta and (weights is not None or init_fn is not None):
            raise InputError(
                f"{'init_fn' if weights is None else 'weights'} is for a model on the meta device, but this one has "
                'its weights. Build it under `with torch.device("meta"):`, or leave the argument out.'
            )
        if weights is not None:
            self._files = WeightFiles(weights, model)
            self._match_keys()

    def _match_keys(self) -> None:
        model, files = self._model, self._files
        names: dict[torch.Tensor, list[str]] = {}
        for name, tensor in (
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        ):
            names.setdefault(tensor, []).append(name)
        for parameter in self._parameters.values():
            if parameter.is_floating_point() and parameter.dtype.itemsize > 1:
                files.check_not_quantised(names[parameter])
        tables = (module.weight for module in model.modules() if isinstance(module, nn.Embedding))
        stored = ((files.find(names[table]), len(table)) for table in tables if table in names)
        # Stored and present rows of each embedding. A head or a bias with the same two has been resized with it.
        resizes = {(files.shape(key)[0], rows) for key, rows in stored if key}
        for name, tensor in self._tensors.items():
            if key := files.find(names[tensor]):
                shape, own = files.shape(key), tuple(tensor.shape)
                is_resized = name in self._parameters and shape[1:] == own[1:] and (*shape[:1], *own[:1]) in resizes
                if shape != own and not is_resized:
                    raise InputError(
                        f"{key} has the shape {files.shape(key)} in {files.source}, but the model's {name} has "
                        f"{tuple(tensor.shape)}. Build the model from the config that belongs to these weights."
                    )
                if shape != own and self._init_fn is None:
                    raise InputError(
                        f"{key} has the shape {shape} in {files.source}, but the model's {name} has {own}. If you have "
                        "resized the embeddings, pass an init_fn that sets any new rows. If not, build the model from "
                        "the config that belongs to these weights."
                    )
                keys = self._grown if shape < own else self._keys
                keys[name] = key
                for alias in names[tensor][1:]:
                    if (other := files.find([alias])) and files.differs(key, other):
                        raise InputError(
                            f"The model ties {alias} to {name}, but {files.source} has other values for each. Build it "
                            "with them untied, as with tie_word_embeddings=False in its config."
                        )
        buffers = self._meta.intersection(self._buffers) - transient_buffers(model) - self._keys.keys()
        self._lacking_buffers = {name for name in buffers if not may_be_missing(model, name)}
        lacking = [name for name in self._parameters if name in self._meta and name not in self._keys]
        lacking += sorted(self._lacking_buffers)
        if not (self._keys or self._grown) or (lacking and self._init_fn is None):
            raise InputError(
                f"The weights {files.source} lack {', '.join(lacking[:3])}{' and more' if len(lacking) > 3 else ''}. "
                "If these are new, such as an adapter's or a head's, pass an init_fn that sets them."
            )

    def fill(self, job: Job, parameters: Parameters, seed: int) -> dict[str, torch.Tensor]:
        """Set the rank's shards, and return the buffers."""
        packings = packings_of(self._model)

        def packed(name: str, whole: torch.Tensor) -> torch.Tensor:
            return packings[name].packed(whole, job.device) if name in packings else whole

        with self._quantisation.swapped():
            read_whole = {name for name, packing in packings.items() if not packing.goes_by_row}
            return self._fill(job, parameters, seed, packed, read_whole)

    def _fill(
        self,
        job: Job,
        parameters: Parameters,
        seed: int,
        packed: Callable[[str, torch.Tensor], torch.Tensor],
        read_whole: Collection[str],
    ) -> dict[str, torch.Tensor]:
        buffers = {}

        def keep(values: Iterator[tuple[str, torch.Tensor]]) -> None:
            for name, whole in values:
                if name in self._buffers:
                    buffers[name] = whole.to("cpu", self._buffers[name].dtype, copy=True)
                else:
                    parameters.assign(name, whole)
                del whole

        real = job.from_first_rank(lambda: sorted(self._tensors.keys() - self._meta - self._keys.keys()))
        keep(_from_first_rank(job, ((name, packed(name, self._tensors[name])) for name in real)))
        needed = sorted({*parameters.held, *self._buffers}.difference(real, self._unloaded))
        parameters.unloaded = set(self._unloaded)
        for name in self._unloaded.intersection(parameters.held):
            local(parameters.held[name].parameter).zero_()
        rows = {name: held.rows for name, held in parameters.held.items() if name not in read_whole}
        job.together(lambda: keep((name, packed(name, each)) for name, each in self._made(needed, rows, seed)))
        return {name: buffers[name] for name in self._buffers}

    def _made(
        self, needed: list[str], rows: Mapping[str, slice | None], seed: int
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Of a stored tensor, only the rank's `rows` are read: for example, its own experts."""
        yield from ((name, self._read(name, rows.get(name))) for name in needed if name in self._keys)
        computed = self._buffers.keys() - self._lacking_buffers
        for kind in (self._parameters.keys(), self._lacking_buffers, computed):
            wanted = {name for name in needed if name in kind and name not in self._keys}
            try:
                for name, whole in self._initialised(wanted, seed, kind is computed):
                    if whole is None:
                        setter = "init_fn" if self._init_fn else "the model's own initialiser"
                        raise InputError(
                            f"{name} is on the meta device, and {setter} does not set all of it, or not alike each "
                            "time. Pass an init_fn that does, with torch's random numbers, or create it on the CPU."
                        )
                    if name in self._grown:
                        stored = self._read(name)
                        whole[: len(stored)] = stored
                    yield name, whole
            except StageplanError:
                raise
            except Exception as error:
                raise InputError(f"Initialising the meta model raised {described(error)}") from error

    def _read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        key, own = self._keys.get(name) or self._grown[name], self._tensors[name]
        stored = self._files.read(key, rows, own.dtype)
        return stored[: len(own)] if own.ndim else stored

    def _initialised(
        self, wanted: set[str], seed: int, are_computed: bool
    ) -> Iterator[tuple[str, torch.Tensor | None]]:
        own, given = own_initialiser(self._model), self._init_fn
        are_buffers = wanted <= self._buffers.keys()

        def both(module: nn.Module) -> None:
            """A user's initialiser seldom knows of computed buffers, such as rotary tables."""
            own(module)
            if given:
                given(module)

        def settled(name: str) -> torch.Tensor | None:
            if name in self._keys or name in self._grown:
                return self._read(name)
            if name not in self._meta:  # only rank 0's values count, and this rank may have others
                return torch.tensor(math.nan, device="cpu")
            return next(self._initialised({name}, seed, False))[1] if are_buffers and name in self._parameters else None

        return initial_values(self._model, both if are_computed else given or own, wanted, seed, settled)


def _from_first_rank(job: Job, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Rank 0's value of each tensor, one at a time."""
    for name, tensor in tensors:
        if job.rank == 0 or job.is_fake:
            copy = tensor.detach().to(job.device).contiguous()
        else:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=job.device)
        if copy.numel():
            dist.broadcast(copy.view(-1).view(torch.uint8), 0, group=job.world)
        yield name, copy
