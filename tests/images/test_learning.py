import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.svm import SVC

from follmer import FollmerError, ImageFlow, load
from follmer.images.fit import ImageSettings, fit_images
from tests.images.cases import NOISE, QUICK, Tiny, blobs


def test_the_digits_are_learnt_and_so_is_a_generator(digits):
    labels, images = digits
    model = ImageFlow(width=16, max_steps=700, batch_size=64, random_state=0).fit(labels, images)
    judge, spread = SVC().fit(images.reshape(-1, 64), labels), images[labels == 3].std(axis=0).mean()
    assert len(model.model_.solver.table) <= 20
    for sampler in (model, generator := model.distill(random_state=0, max_steps=120)):
        drawn = sampler.sample(np.arange(10), 40, random_state=1)
        assert (judge.predict(drawn.reshape(-1, 64)) == np.arange(10).repeat(40)).mean() > 0.9
        assert 0.65 < drawn[3].std(axis=0).mean() / spread < 1.25
        assert set(np.unique(drawn)) <= set(range(17))
    assert len(generator.model_.solver.table) == 1
    with pytest.raises(FollmerError, match="already a distilled"):
        generator.distill()


def test_a_vector_sets_the_colours_that_it_should():
    model = ImageFlow(width=8, max_steps=400, batch_size=64, random_state=0).fit(*blobs(2000, 0))
    X = np.array([[-0.6, 0.5], [0.4, -0.3]])
    colours = model.sample(X, 200, random_state=0).mean(axis=(2, 3))
    np.testing.assert_allclose(colours[..., :2].mean(axis=1), X, atol=0.08)
    assert (colours[..., :2].std(axis=1) < NOISE).all()
    np.testing.assert_allclose(colours[..., 2].std(axis=1), 1, atol=0.25)


def test_inpainting_follows_the_observed_pixels():
    images, mask = blobs(2000, 0)[1], np.indices((5, 7))[1] < 3
    model = ImageFlow(width=8, max_steps=300, batch_size=64, random_state=0)
    model.fit(np.where(mask[..., None], images, np.nan), images)
    new = blobs(50, 1)[1]
    drawn = model.sample(new, 4, random_state=0, mask=mask)
    errors = drawn[:, :, ~mask].mean(axis=(1, 2)) - new[:, ~mask].mean(axis=1)
    assert np.abs(errors).mean() < 0.1


class Interrupt(Exception):
    pass


@pytest.mark.parametrize("own", [False, True])
def test_a_resumed_fit_equals_an_uninterrupted_one(tmp_path, own):
    X, images = blobs(100, 0)
    settings = ImageSettings(8, Tiny(2, (3, 5, 7)) if own else None, max_steps=100, batch_size=16)
    resumable = ImageSettings(**vars(settings) | {"checkpoint": tmp_path})

    def stop(stage, done):
        if done > 0.7:
            raise Interrupt

    with pytest.raises(Interrupt):
        fit_images(X, images, None, resumable, 0, stop)
    (state,) = tmp_path.iterdir()
    losses, states = torch.load(state)
    assert len(losses) == 4  # the start, and three rounds of 20 steps
    torch.save(([*losses[:-1], losses[-1] * (1 + 1e-9)], states), state)  # a mark that shows it was read
    resumed = fit_images(X, images, None, resumable, 0)
    whole = fit_images(X, images, None, settings, 0)
    assert resumed.record["curves"]["field"][3][1] == whole.record["curves"]["field"][3][1] * (1 + 1e-9)
    torch.testing.assert_close(resumed.field.state_dict(), whole.field.state_dict(), rtol=0, atol=0)


class Scaled(Tiny):
    def __init__(self, factor=1.0, fixed=0.0):
        super().__init__(2, (3, 5, 7))
        self.factor, self.fixed = factor, torch.nn.Parameter(torch.tensor(fixed), requires_grad=False)
        self.register_buffer("attention_mask", torch.tensor(-np.inf))

    def forward(self, z, t, condition):
        return self.factor * super().forward(z, t, condition) + self.fixed


def test_a_checkpoint_of_another_run_or_a_damaged_one_is_not_used(tmp_path):
    X, images = blobs(40, 0)

    def name(images, field):
        settings = ImageSettings(field=field, max_steps=1, checkpoint=tmp_path)
        return fit_images(X, images, None, settings, 0).record["checkpoint"]

    first = name(images, Scaled())
    (state,) = tmp_path.iterdir()
    state.write_bytes(state.read_bytes()[:1000])
    assert name(images, Scaled()) == first
    others = (images[::-1], Scaled()), (images, Scaled(factor=5.0)), (images, Scaled(fixed=0.5))
    assert len({first, *(name(*other) for other in others)}) == 4


def test_a_finished_fit_removes_its_checkpoint_and_an_infinite_buffer_loads(tmp_path):
    X, images = blobs(40, 0)
    model = ImageFlow(field=Scaled(), checkpoint=tmp_path / "state", **QUICK).fit(X, images)
    assert not list(tmp_path.iterdir())
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model", Scaled()).sample(X, 1, 0), model.sample(X, 1, 0))


def test_fitting_leaves_the_users_module_and_generators_alone():
    module = Tiny(2, (3, 5, 7))
    before, state = (
        {name: value.clone() for name, value in module.state_dict().items()},
        torch.get_rng_state(),
    )
    model = ImageFlow(field=module, **QUICK)
    first = model.fit(*blobs(50, 0)).sample([[0.0, 0.0]], 2, 0)
    np.testing.assert_array_equal(clone(model).fit(*blobs(50, 0)).sample([[0.0, 0.0]], 2, 0), first)
    torch.testing.assert_close(module.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), state)


def test_divergence_is_a_plain_error(digits):
    with pytest.raises(FollmerError, match="diverged"):
        ImageFlow(learning_rate=1e3, **QUICK).fit(*digits)


@pytest.mark.parametrize("objective", ["velocity", "score"])
def test_the_papers_objectives_lower_their_loss(digits, objective):
    model = ImageFlow(objective=objective, **QUICK | {"max_steps": 100}).fit(*digits)
    (_, first), *_, (_, last) = model.model_.record["curves"]["field"]
    assert last < 0.9 * first


@pytest.mark.parametrize("shape", [(1, 9), (17, 19), (33, 4, 2)])
def test_any_size_of_image_is_taken(shape):
    images = np.random.default_rng(0).integers(0, 256, (12, *shape), np.uint8)
    model = ImageFlow(**QUICK | {"max_steps": 1, "width": 2}).fit(["a", "b"] * 6, images)
    assert model.sample(["b"], 2).shape == (1, 2, *shape)


def test_a_constant_channel_stays_constant():
    X, images = blobs(40, 0)
    images[..., 1] = 5000.5
    assert (ImageFlow(**QUICK).fit(X, images).sample(X[:3], 2)[..., 1] == 5000.5).all()
