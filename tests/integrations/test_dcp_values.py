"""DCP gives back what was saved, and does what torch's own classes do wherever they lose nothing."""

import copy
import dataclasses
import enum
import pickle
from collections import Counter, OrderedDict, UserDict, defaultdict
from types import MappingProxyType

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

import tensorpost as tp
from tensorpost.integrations.dcp import Reader, SavePlanner, Writer
from tensorpost.testing import assert_same
from tests.integrations.dcp_ranks import GRID, failure, load, save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FEWER = settings(max_examples=max(15, settings().max_examples // 3))  # each one syncs to the disk
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.complex64]
tensors = st.builds(
    lambda shape, dtype, seed, turn: turn(
        torch.randint(9, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
    ),
    st.lists(st.integers(0, 3), max_size=2),
    st.sampled_from(DTYPES),
    st.integers(0, 99),
    st.sampled_from([lambda tensor: tensor, torch.t]),
)
plain = st.sampled_from([None, True, 7, 0.5, "text", b"bytes", (1, "a"), frozenset({1})])
text_keys = st.sampled_from(["a", "b", "c d", "state"])
any_keys = text_keys | st.sampled_from([0, 1, "2", -3, (4, 5), None, b"k", False])


def states(keys, kinds, least):
    def containers(children):
        dicts = st.dictionaries(keys, children, min_size=least, max_size=3)
        made = st.builds(lambda kind, items: kind(items), st.sampled_from(kinds), dicts)
        return made | st.lists(children, min_size=least, max_size=3)

    values = st.recursive(tensors | plain, containers, max_leaves=8)
    return st.dictionaries(text_keys, values, min_size=1, max_size=3)


def mapped(node, change):
    if isinstance(node, dict):
        return type(node)({key: mapped(child, change) for key, child in node.items()})
    return [mapped(child, change) for child in node] if type(node) is list else change(node)


def blank(state, dtype=None):
    return mapped(state, lambda v: torch.zeros_like(v, dtype=dtype) if torch.is_tensor(v) else 0)


@pytest.mark.filterwarnings("ignore:Casting complex")
@FEWER
@given(states(text_keys, [dict], 1), st.sampled_from([None, *DTYPES]), st.booleans())
def test_a_load_ends_as_with_torchs_own_classes(tmp_path_factory, state, dtype, only_first):
    folder = tmp_path_factory.mktemp("both")
    theirs = dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "a", sync_files=False))
    save(state, folder / "b")
    ours = Reader(folder / "b").read_metadata()
    assert ours.planner_data == theirs.planner_data
    for name, stored in theirs.state_dict_metadata.items():
        assert getattr(ours.state_dict_metadata[name], "chunks", 0) == getattr(stored, "chunks", 0)
    wanted = dict([next(iter(state.items()))]) if only_first else state
    expected = blank(wanted, dtype)
    dcp.load(expected, checkpoint_id=folder / "a")
    assert_same(expected, load(blank(wanted, dtype), folder / "b"))


@FEWER
@given(states(any_keys, [dict, OrderedDict, Counter], 0), st.booleans())
def test_any_nesting_comes_back_through_both_loaders(tmp_path_factory, state, our_planners):
    folder = tmp_path_factory.mktemp("any")
    dcp.save(state, storage_writer=Writer(folder), planner=SavePlanner() if our_planners else None)
    assert_same(state, tp.load(folder))
    assert_same(state, load(blank(state), folder))
    assert_same(
        mapped(state, lambda v: v.tolist() if torch.is_tensor(v) else v),
        mapped(
            load(dict.fromkeys(state), folder), lambda v: v.tolist() if torch.is_tensor(v) else v
        ),
    )


@pytest.mark.parametrize(
    "target",
    [{"w": torch.ones(2)}, {"new": torch.ones(1)}, {"d": {"n": 0, "new": 0}}, {"l": [GRID] * 2}],
    ids=["shape", "tensor", "value", "list"],
)
def test_what_torch_refuses_is_refused(tmp_path, target):
    state = {"w": GRID, "d": {"n": 1}, "l": [GRID]}
    dcp.save(state, checkpoint_id=tmp_path / "a")
    save(state, tmp_path / "b")
    with pytest.raises(dcp.CheckpointException) as theirs:
        dcp.load(blank(target), checkpoint_id=tmp_path / "a")
    with failure(Exception, str(theirs.value.failures[0][0])):
        load(blank(target), tmp_path / "b")


def optimizer_set_ups():
    from torch.testing._internal.common_optimizers import optim_db

    return [(i.optim_cls, given.kwargs) for i in optim_db for given in i.optim_inputs_func("cpu")]


class Training:
    def __init__(self, kind, options):
        self.weights = [torch.nn.Parameter(GRID.sin()), torch.nn.Parameter(GRID.view(7, 5).cos())]
        self.optimizer = kind(self.weights, **copy.deepcopy(options))
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3])

    def closure(self):
        self.optimizer.zero_grad()
        loss = (self.weights[0] @ self.weights[1]).square().mean()
        loss.backward()
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            for weight in self.weights:
                weight.grad = weight.grad.to_sparse()
        return loss

    def run(self):
        for _ in range(2):
            self.optimizer.step(self.closure)
            self.scheduler.step()
        return [weight.tolist() for weight in self.weights]

    def state(self):
        weights = [weight.detach() for weight in self.weights]
        return {"weights": weights, "optimizer": self.optimizer, "scheduler": self.scheduler}


@pytest.mark.slow
def test_every_optimizer_set_up_of_torchs_resumes(tmp_path):
    set_ups = optimizer_set_ups()
    assert len(set_ups) > 60
    for kind, options in set_ups:
        first, by_dcp, by_load = (Training(kind, options) for _ in range(3))
        first.run()
        save(first.state(), tmp_path)
        load(by_dcp.state(), tmp_path)
        into = {"weights": by_load.state()["weights"], "optimizer": ..., "scheduler": ...}
        got = tp.load(tmp_path, into=into)
        by_load.optimizer.load_state_dict(got["optimizer"])
        by_load.scheduler.load_state_dict(got["scheduler"])
        assert repr(first.run()) == repr(by_dcp.run()) == repr(by_load.run()), (kind, options)


def test_an_optimizer_gets_the_entries_that_it_has_not_made_yet(tmp_path):
    trained, new = (Training(torch.optim.Adam, {}) for _ in range(2))
    trained.run()
    new.weights[0].sum().backward()
    new.optimizer.step()
    save(trained.state(), tmp_path)
    load(new.state(), tmp_path)
    assert trained.run() == new.run()


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        ([{"loss": 0.5}, {"loss": 0.4}], [{"loss": 9.0}]),
        ([{"loss": 0.5}], [{"loss": 9.0}, {"loss": 9.0}]),
        ([], [{"loss": 9.0}]),
        ([{"lr": 0.01, "initial_lr": 0.1}], [{"lr": 0.1}]),
        ({}, {"seen": 1}),
        (None, {"seen": 1}),
        ({"best": GRID}, {"best": None}),
        (Counter({30: 1}), {}),
        (defaultdict(list, {1: [2]}), {}),
        ([GRID, GRID * 2], [GRID * 0]),
    ],
)
def test_the_target_follows_what_was_saved(tmp_path, saved, target):
    save({"x": saved}, tmp_path)
    assert_same(saved, load({"x": target}, tmp_path)["x"])


def test_a_save_in_the_background_keeps_the_layout(tmp_path):
    state = {"optim": {"state": {0: {"m": GRID}}, "none": {}}, "milestones": Counter({3: 1})}
    for planner in (SavePlanner(), None):
        dcp.async_save(state, storage_writer=Writer(tmp_path), planner=planner).result()
        assert_same(state, tp.load(tmp_path))


def test_a_state_that_is_not_flattened_keeps_its_layout(tmp_path):
    state = {"a": {1: GRID * 2}, "none": {}, "w": GRID}
    dcp.save(state, storage_writer=Writer(tmp_path), planner=SavePlanner(flatten_state_dict=False))
    assert_same(state, tp.load(tmp_path))
    got = load({"a": {}, "none": None, "w": GRID * 0}, tmp_path, flatten_state_dict=False)
    assert_same(state, got)


def test_torchs_own_planners_lose_nothing_either(tmp_path):
    trained, new = (Training(torch.optim.Adam, {}) for _ in range(2))
    trained.run()
    dcp.save(trained.state(), storage_writer=Writer(tmp_path))
    dcp.load(new.state(), storage_reader=Reader(tmp_path))
    assert trained.run() == new.run()


def test_a_dict_that_names_some_of_the_tensors_chooses_them(tmp_path):
    stages = {"0.weight": GRID, "1.weight": GRID, "1._extra_state": "of the other stage"}
    save({"app": {"model": stages, "optim": {"m": GRID}, "step": 1}}, tmp_path)
    got = load({"app": {"model": {"0.weight": GRID * 0}}}, tmp_path)
    assert_same({"app": {"model": {"0.weight": GRID}}}, got)


def test_a_partial_load_keeps_the_objects_that_were_not_saved(tmp_path):
    save({"d": {"n": 1}}, tmp_path)
    own = np.arange(3)
    got = load({"d": {"n": 0, "new": own}, "other": [own]}, tmp_path, allow_partial_load=True)
    assert got["d"]["n"] == 1 and got["d"]["new"] is own and got["other"][0] is own


class Settings(dict):
    pass


class Split(enum.Enum):
    TRAIN = 1


def test_mappings_and_keys_of_other_classes(tmp_path, registry):
    unknown = {"proxy": MappingProxyType({1: 2}), "lambda": defaultdict(lambda: 0, {1: 2})}
    save(unknown | {"own": Settings(a=1), "weights": UserDict(w=GRID)}, tmp_path)
    got = tp.load(tmp_path)
    assert got["proxy"] == got["lambda"] == {1: 2} and got["own"] == {"a": 1}
    weights = UserDict(w=GRID * 0)
    assert load({"weights": weights}, tmp_path)["weights"] is weights
    assert torch.equal(weights["w"], GRID)

    state = {"own": Settings(a=1, b=Settings()), "by split": {Split.TRAIN: GRID}}
    with failure(tp.EncodeError, "Split"):
        save(state, tmp_path)
    registry.register([Settings, Split])
    dcp.save(state, storage_writer=Writer(tmp_path), planner=SavePlanner(registry=registry))
    assert_same(state, tp.load(tmp_path, registry=registry))
    assert_same(state, load({"own": Settings(a=0), "by split": {}}, tmp_path, registry=registry))
    with failure(tp.EncodeError, "both read '1'"):
        save({"d": {1: {"a": 1}, "1": {"b": 2}}}, tmp_path)


def test_a_planner_may_rename_and_drop_items(tmp_path):
    class Editing(SavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            super().set_up_planner(state_dict, storage_meta, is_coordinator)
            self.state_dict["added"] = self.state_dict.pop("d.1")

    dcp.save({"d": {0: 5, 1: 6, 2: {}}}, storage_writer=Writer(tmp_path), planner=Editing())
    assert tp.load(tmp_path) == {"d": {0: 5, 2: {}}, "added": 6}


VIEWS = {
    "tied": lambda w: {"a": w, "b": w},
    "transposed": lambda w: {"a": w, "b": w.t()},
    "flat": lambda w: {"a": w.view(-1), "b": w[1:3]},
    "columns": lambda w: {"a": w[:, :4], "b": w[:, 3:]},
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_targets_may_share_memory_only_if_their_values_agree(tmp_path, views):
    save(views(GRID), tmp_path)
    load(views(target := GRID * 0), tmp_path)
    assert torch.equal(target, GRID)
    save(views(GRID) | {"b": views(GRID + 1)["b"]}, tmp_path)
    with failure(tp.DecodeError, "saved with different values"):
        load(views(GRID * 0), tmp_path)


def test_planners_may_pass_every_tensor_through_one_buffer(tmp_path):
    buffer = torch.empty(GRID.shape)

    class Saving(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return buffer.copy_(super().resolve_data(item))

    class Loading(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return buffer

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor)

    state = {"a": GRID, "b": GRID * 2, "by number": {1: 2}}
    dcp.save(state, storage_writer=Writer(tmp_path), planner=Saving())
    dcp.load(target := blank(state), storage_reader=Reader(tmp_path), planner=Loading())
    assert_same(state, target)


def test_a_subclass_of_torchs_planner_is_given_the_pickles_that_it_expects(tmp_path):
    save({"step": 3}, tmp_path)

    class Doubling(dcp.DefaultLoadPlanner):
        def load_bytes(self, item, value):
            self.original_state_dict["step"] = 2 * torch.load(value)

    dcp.load(target := {"step": 0}, storage_reader=Reader(tmp_path), planner=Doubling())
    assert target == {"step": 6}


class Wrapped(torch.Tensor):
    """A wrapper subclass, like those of low-bit optimizers."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


@pytest.mark.parametrize("way", ["registered", "pickled"])
def test_a_wrapper_subclass_is_saved_and_loaded(tmp_path, registry, way):
    registry.register(Wrapped)
    options = {"registry": registry} if way == "registered" else {"allow_pickle": True}
    dcp.save({"w": Wrapped(GRID)}, storage_writer=Writer(tmp_path), planner=SavePlanner(**options))
    assert torch.equal(load({"w": Wrapped(GRID * 0)}, tmp_path, **options)["w"].inner, GRID)
    assert torch.equal(tp.load(tmp_path, **options)["w"].inner, GRID)


@pytest.mark.parametrize("planner", [SavePlanner, dcp.DefaultSavePlanner])
def test_an_offloaded_model_is_refused_and_the_old_checkpoint_stays(tmp_path, planner):
    save({"step": 1}, tmp_path)
    offloaded = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta"))
    for model in (offloaded, offloaded[1].state_dict(), dict(offloaded.state_dict())):
        with failure(tp.EncodeError, "gather"):
            dcp.save({"model": model}, storage_writer=Writer(tmp_path), planner=planner())
    assert tp.load(tmp_path) == {"step": 1}


def test_a_meta_target_is_given_memory(tmp_path):
    save({"w": GRID}, tmp_path)
    with pytest.MonkeyPatch.context() as patch:  # torch asks the job which device to use
        patch.setattr(
            torch.distributed.distributed_c10d, "_get_pg_default_device", lambda: GRID.device
        )
        patch.setattr(torch.cpu, "current_device", lambda: "cpu")
        assert torch.equal(load({"w": GRID.to("meta")}, tmp_path)["w"], GRID)


@dataclasses.dataclass
class Progress:
    step: int


@pytest.mark.parametrize("our_planner", [True, False])
def test_a_save_in_another_process_takes_the_registrations_along(
    tmp_path, monkeypatch, our_planner
):
    """`async_save` pickles the writer and the planner for that process."""
    parent = tp.Registry()
    parent.register(Progress)
    with monkeypatch.context() as patch:
        patch.setattr(tp, "default_registry", parent)
        sent = pickle.dumps((Writer(tmp_path), SavePlanner() if our_planner else None))
    writer, planner = pickle.loads(sent)
    dcp.save({"p": Progress(1)}, storage_writer=writer, planner=planner)
    assert tp.load(tmp_path, registry=parent) == {"p": Progress(1)}
