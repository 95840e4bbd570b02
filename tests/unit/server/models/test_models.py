"""Model families, their ONNX exports, and the private fast path."""

import pickle

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

from mefa_server.models.families import FAMILIES
from mefa_server.models.inference import OnnxModel
from mefa_server.models.instance_based import NeighbourSearch, NeighbourVote
from mefa_server.models.model import export_onnx
from mefa_server.models.networks import ConvNetwork, DenseNetwork, sample_poisson_batches
from mefa_server.models.pool import Pool


def make_image_pool(labels, classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(classes, 64))[labels] + rng.normal(size=(len(labels), 64))
    return Pool(x.astype(np.float32), labels, classes, (8, 8, 1))


def test_a_pickled_trainer_keeps_its_settings():
    pool, trainer = make_image_pool(np.arange(100) % 2, 2), FAMILIES["strong_lr"]
    unpickled = pickle.loads(pickle.dumps(trainer))
    assert (unpickled(pool, 0).predict(pool.x) == trainer(pool, 0).predict(pool.x)).all()


@pytest.mark.parametrize(
    "present_classes", [[0, 1], [0, 1, 3], [2]], ids=["binary", "a class unseen", "one seen"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_learns_and_exports_with_a_column_for_every_class(family, present_classes):
    classes = 2 if present_classes == [0, 1] else 4
    pool = make_image_pool(np.resize(present_classes, 240), classes)
    model = FAMILIES[family](pool.take(np.arange(120)), 0)
    native, exported = model.predict(pool.x), OnnxModel(export_onnx(model, pool.x)).predict(pool.x)
    assert native.shape == exported.shape == (240, classes)
    assert np.quantile(np.abs(native - exported), 0.98) < 1e-4
    assert (native.argmax(axis=1) == pool.y)[120:].mean() > 0.75


def test_an_export_that_disagrees_is_refused():
    pool = make_image_pool(np.arange(100) % 2, 2)
    model = FAMILIES["lr_l2"](pool, 0)

    class Swapped:
        add_to_graph = model.add_to_graph

        def predict(self, x):
            return model.predict(x)[:, ::-1]

    with pytest.raises(RuntimeError, match="agrees"):
        export_onnx(Swapped(), pool.x)


@pytest.mark.parametrize("sizes", [[7, 3], [7, 16, 3], [7, 16, 8, 3]])
@pytest.mark.parametrize("clip", [0.05, 2.0, 1e6])
def test_the_fast_path_gives_opacus_clipped_gradients(sizes, clip):
    generator = torch.Generator().manual_seed(0)
    network = DenseNetwork(sizes, generator)
    network.parameters.normal_(0, 0.5, generator=generator)
    x, y = torch.randn(50, 7, generator=generator), torch.arange(50) % 3
    linears = [nn.Linear(*weight.shape) for weight, _ in network.layers]
    for linear, (weight, bias) in zip(linears, network.layers, strict=True):
        linear.load_state_dict({"weight": weight.T, "bias": bias})
    layers = [layer for linear in linears for layer in (linear, nn.ReLU())][:-1]
    module = GradSampleModule(nn.Sequential(*layers), loss_reduction="sum")
    optimiser = DPOptimizer(
        torch.optim.SGD(module.parameters()), noise_multiplier=0, max_grad_norm=clip,
        expected_batch_size=None, loss_reduction="sum",
    )  # fmt: skip
    nn.functional.cross_entropy(module(x.requires_grad_()), y, reduction="sum").backward()
    optimiser.pre_step()
    network.set_gradient(x.detach(), y, clip=clip, noise=0, dropout=0)
    for linear, (weight, bias) in zip(linears, network.layer_gradients, strict=True):
        torch.testing.assert_close(weight.T, linear.weight.grad, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(bias, linear.bias.grad, rtol=1e-4, atol=1e-5)


def test_separately_clipped_parts_each_have_the_clipping_norm():
    generator = torch.Generator().manual_seed(0)
    network = DenseNetwork([7, 5, 4, 3], generator, clip_per_tensor=True)
    network.parameters.normal_(0.2, 0.5, generator=generator)
    x = torch.randn(1, 7, generator=generator)
    y = torch.tensor(network.snapshot().predict(x.numpy()).argmin(axis=1))
    network.set_gradient(x, y, clip=0.01, noise=0, dropout=0)
    norms = [part.norm().item() for layer in network.layer_gradients for part in layer]
    assert norms == pytest.approx([0.01] * 6, rel=1e-3)


def build_networks():
    generator = torch.Generator().manual_seed(0)
    pool = make_image_pool(np.arange(600) % 3, 3)
    return pool, {
        "dense": DenseNetwork([64, 200, 3], generator),
        "cnn": ConvNetwork(pool, (16, 32), 3, (64,), generator),
    }


@pytest.mark.parametrize("kind", ["dense", "cnn"])
@pytest.mark.parametrize("batch", [0, 600])
def test_noise_has_its_scale_even_on_an_empty_batch(kind, batch):
    pool, network = build_networks()[0], build_networks()[1][kind]
    x, y = torch.from_numpy(pool.x[:batch]), torch.from_numpy(pool.y[:batch])
    for _ in range(2):
        network.set_gradient(x, y, clip=0.5, noise=300, dropout=0)
        assert network.gradient.std().item() == pytest.approx(150, rel=0.03)


def test_opacus_clips_a_cnn_over_a_batch_in_parts():
    pool, network = build_networks()[0], build_networks()[1]["cnn"]
    x, y = torch.from_numpy(pool.x[:1]).repeat(600, 1), torch.zeros(600, dtype=torch.long)
    network.set_gradient(x, y, clip=0.01, noise=0, dropout=0)
    assert network.gradient.norm().item() == pytest.approx(6, rel=1e-3)


def test_batches_are_poisson():
    batches = sample_poisson_batches(1_000, 0.07, torch.Generator().manual_seed(0))
    sizes = np.array([len(next(batches)) for _ in range(2_000)])
    assert (sizes.mean(), sizes.var()) == pytest.approx((70, 70 * 0.93), rel=0.08)


@pytest.mark.parametrize(("points", "k"), [(5, 5), (100, 12), (1_001, 12)])
def test_neighbours_vote_as_scikit_learns_do(points, k):
    rng = np.random.default_rng(points)
    x, queries = rng.normal(size=(points, 6)).astype("f4"), rng.normal(size=(150, 6)).astype("f4")
    y = np.arange(points) % 3
    expected = KNeighborsClassifier(k).fit(x, y).predict_proba(queries)
    assert NeighbourVote(y, 3).predict(NeighbourSearch(x, k).predict(queries)) == pytest.approx(
        expected
    )
