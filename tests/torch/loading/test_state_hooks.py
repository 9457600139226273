"""`load_model` fills a module as its own `load_state_dict` does."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import unweight
from unweight.torch.weight.parameter import packed_of

from tensors import assert_same_bits, normal


def linear():
    return nn.Linear(128, 128, dtype=torch.bfloat16)


class WithExtraState(nn.Sequential):
    def __init__(self):
        super().__init__(linear())
        self.gain = torch.rand(1000)

    def get_extra_state(self):
        return self.gain

    def set_extra_state(self, state):
        self.gain = state


def hooked(hook):
    model = nn.Sequential(linear())
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: hook(state))
    return model


def with_post_hook():
    def negate(model, keys):
        model[0].weight.data.neg_()

    model = nn.Sequential(linear())
    model.register_load_state_dict_post_hook(negate)
    return model


class Overriding(nn.Sequential):
    def __init__(self):
        super().__init__(linear())

    def load_state_dict(self, state, **options):
        super().load_state_dict({name: -tensor for name, tensor in state.items()}, **options)


BUILDS = {
    "a wrapper": lambda: nn.Sequential(checkpoint_wrapper(linear())),
    "extra state": WithExtraState,
    "transposing": lambda: hooked(lambda state: state.update({"0.weight": state["0.weight"].T})),
    "writing": lambda: hooked(lambda state: state["0.weight"].mul_(2)),
    "a hook afterwards": with_post_hook,
    "its own method": Overriding,
}


def save(state, folder):
    safetensors.torch.save_file(state, folder / "model.safetensors")
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_it_gives_what_torch_gives(build, strict, tmp_path):
    expected = build()
    expected.load_state_dict(save(build().state_dict(), tmp_path))
    model = unweight.load_model(build(), tmp_path, strict=strict)
    assert sum(map(bool, map(packed_of, model.parameters()))) == 1
    assert model.state_dict().keys() == expected.state_dict().keys()
    for name, tensor in expected.state_dict().items():
        assert_same_bits(model.state_dict()[name], tensor)
    assert all(p.requires_grad for p in unweight.decompress_model(model).parameters())


def test_an_error_puts_the_extra_state_back(tmp_path):
    save(WithExtraState().state_dict() | {"more": normal(2)}, tmp_path)
    model = WithExtraState()
    gain, weight = model.gain, model[0].weight
    with pytest.raises(unweight.UnweightError, match="has more, which"):
        unweight.load_model(model, tmp_path)
    assert model.gain is gain and model[0].weight is weight


def test_a_method_that_cannot_assign_is_refused(tmp_path):
    class Old(Overriding):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(state, strict=strict)

    save(Old().state_dict(), tmp_path)
    with pytest.raises(unweight.UnweightError, match=r"takes no `assign`.*iter_tensors"):
        unweight.load_model(Old(), tmp_path)
