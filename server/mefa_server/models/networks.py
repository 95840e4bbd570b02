"""Defines dense and convolutional networks, and trains them by gradient descent or DP-SGD."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.adam import adam

from mefa_server.models.model import Chain, GraphBuilder, Model
from mefa_server.models.pool import Pool
from mefa_server.stats.arrays import Floats

_relu_backward = torch.ops.aten.threshold_backward.grad_input  # in place, and in one pass
_NORM_EPSILON = 1e-6  # Opacus adds the same value to a norm, so both clip identically.

_CHUNK_ROWS = 256  # bounds the memory that feature maps and per-record gradients take
_SMALL_CHANNELS, _SMALL_KERNEL_SIZE = (16, 32), 3  # small enough to train many on a CPU
_MIN_BATCHES, _MIN_BATCH_SIZE = 12, 16  # batches per epoch, and images per batch


@dataclass(frozen=True)
class DenseModel:
    """A trained dense network. With one output, it is a regressor."""

    layers: tuple[tuple[Floats, Floats], ...]  # weights [inputs, outputs] and biases

    def predict(self, x: Floats) -> Floats:
        values = torch.from_numpy(np.asarray(x, np.float32))
        for depth, (weight, bias) in enumerate(self.layers):
            values = values.relu_() if depth else values
            values = _matmul(values, torch.from_numpy(weight)).add_(torch.from_numpy(bias))
        return (values.softmax(dim=1) if values.shape[1] > 1 else values).numpy()

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        for depth, (weight, bias) in enumerate(self.layers):
            x = graph.add_node("Gemm", graph.add_node("Relu", x) if depth else x, weight, bias)
        return graph.add_node("Softmax", x) if len(bias) > 1 else x


class DenseNetwork:
    """A trainable dense network, which implements the `Network` protocol.

    The parameters and the gradient are one flat tensor each, so a step needs one optimiser update
    and one noise draw. The backward pass is explicit, which makes per-record clipping cheap. With
    `clip_per_tensor`, each weight matrix and each bias is clipped separately.
    """

    def __init__(
        self, sizes: list[int], generator: torch.Generator, *, clip_per_tensor: bool = False
    ) -> None:
        self._sizes, self._generator, self._clip_per_tensor = sizes, generator, clip_per_tensor
        parameter_count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
        self.parameters = torch.zeros(parameter_count, device=generator.device)
        self.gradient = torch.zeros_like(self.parameters)
        self.layers = self._split_layers(self.parameters)
        self.layer_gradients = self._split_layers(self.gradient)
        for weight, _ in self.layers[:-1]:  # as Glorot and Bengio (2010) scale them
            weight.normal_(0, (2 / sum(weight.shape)) ** 0.5, generator=generator)

    def set_gradient(
        self, x: Tensor, y: Tensor, *, clip: float | None, noise: float, dropout: float
    ) -> None:
        """Set `gradient` to the sum of the clipped per-record gradients, plus Gaussian noise."""
        if clip and noise:
            self.gradient.normal_(0, noise * clip, generator=self._generator)
        else:
            self.gradient.zero_()
        activations = [x]
        for weight, bias in self.layers[:-1]:
            hidden = _matmul(activations[-1], weight).add_(bias).relu_()
            if dropout:
                keep_mask = (
                    torch.empty_like(hidden).uniform_(generator=self._generator).ge_(dropout)
                )
                hidden.mul_(keep_mask).div_(1 - dropout)
            activations.append(hidden)
        weight, bias = self.layers[-1]
        deltas = [compute_loss_gradient(_matmul(activations[-1], weight).add_(bias), y)]
        for (weight, _), hidden in zip(self.layers[:0:-1], activations[:0:-1], strict=True):
            delta = _matmul(deltas[0], weight.T)
            _relu_backward(delta, hidden, 0, grad_input=delta)
            deltas.insert(0, delta.div_(1 - dropout) if dropout else delta)
        for (weight, bias), inputs, delta, (weight_factors, bias_factors) in zip(
            self.layer_gradients,
            activations,
            deltas,
            self._compute_clip_factors(activations, deltas, clip),
            strict=True,
        ):
            bias.addmv_(delta.T, bias_factors)
            if clip is not None and inputs.shape[1] < delta.shape[1]:  # scale the narrower one
                inputs = inputs * weight_factors[:, None]
            elif clip is not None:
                delta.mul_(weight_factors[:, None])
            weight.add_(_matmul(inputs.T, delta))

    def _compute_clip_factors(
        self, activations: list[Tensor], deltas: list[Tensor], clip: float | None
    ) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's per-record clipping factors, for its weights and for its biases."""
        if clip is None:
            return [(ones := deltas[0].new_ones(len(deltas[0])), ones)] * len(deltas)

        def compute_factor(squared_norms: Tensor) -> Tensor:
            return (clip / squared_norms.sqrt_().add_(_NORM_EPSILON)).clamp_(max=1)

        # A layer's gradient for one record is an outer product, so its norm factorises.
        factors = zip(
            map(_compute_squared_norms, activations),
            map(_compute_squared_norms, deltas),
            strict=True,
        )
        if self._clip_per_tensor:
            return [
                (compute_factor(inputs * delta), compute_factor(delta)) for inputs, delta in factors
            ]
        squared = deltas[0].new_zeros(len(deltas[0]))
        for inputs, delta in factors:
            squared.addcmul_(inputs.add_(1), delta)
        return [(scale := compute_factor(squared), scale)] * len(deltas)

    def snapshot(self) -> DenseModel:
        layers = self._split_layers(self.parameters.to("cpu", copy=True))
        return DenseModel(tuple((weight.numpy(), bias.numpy()) for weight, bias in layers))

    def _split_layers(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        layers = []
        for inputs, outputs in pairwise(self._sizes):
            block, flat = flat[: (inputs + 1) * outputs], flat[(inputs + 1) * outputs :]
            layers.append((block[:-outputs].view(inputs, outputs), block[-outputs:]))
        return layers


def compute_loss_gradient(outputs: Tensor, y: Tensor) -> Tensor:
    """Return each record's gradient of cross-entropy, or of half squared error for one output."""
    if outputs.shape[1] == 1:
        return outputs - y[:, None]
    return outputs.softmax(dim=1).scatter_(1, y.long()[:, None], -1.0, reduce="add")


def _compute_squared_norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.square_()


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices. On AMD processors, NumPy's BLAS is twice as fast as torch's."""
    return torch.from_numpy(left.numpy() @ right.numpy()) if left.is_cpu else left @ right


class Network(Protocol):
    """A network that `TrainingConfig.train` can optimise."""

    parameters: Tensor  # flat
    gradient: Tensor  # of the same shape

    def set_gradient(
        self, x: Tensor, y: Tensor, *, clip: float | None, noise: float, dropout: float
    ) -> None:
        """Set `gradient` to the sum of the loss gradients of the batch `x`, `y`.

        Args:
            x: The batch's inputs.
            y: The batch's labels.
            clip: The maximum norm of each record's gradient, or None for no clipping.
            noise: The standard deviation of the added Gaussian noise, in units of `clip`.
            dropout: The probability of dropping a hidden unit.
        """
        ...

    def snapshot(self) -> Model:
        """Return a copy of the current weights as a model."""
        ...


def create_generator(seed: int) -> torch.Generator:
    """Return a seeded generator on the training device, which is the GPU if there is one."""
    return torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(seed)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The hyperparameters of gradient descent or DP-SGD (Abadi et al., 2016).

    Calling an instance trains a dense network, so it is a `Trainer`.
    """

    hidden: tuple[int, ...]  # the widths of the hidden layers
    epochs: float
    batch_size: float  # the expected size under DP-SGD
    learning_rate: float
    use_adam: bool = True
    final_rate_ratio: float = 1.0  # `learning_rate` decays linearly to this fraction
    decay_epochs: float | None = None  # when the decay ends; the last step by default
    l1: float = 0.0  # both penalties are added to the summed loss, as 1/C is in scikit-learn
    l2: float = 0.0
    dropout: float = 0.0
    clip: float | None = None  # set for DP-SGD, which also uses Poisson sampling
    noise: float = 0.0  # in units of `clip`
    min_steps: int = 0  # small data needs more epochs to train at all

    def __call__(self, records: Pool, seed: int) -> Model:
        generator = create_generator(seed)
        network = DenseNetwork([records.x.shape[-1], *self.hidden, records.output_count], generator)
        return next(self.train(network, records, generator))

    def count_steps(self, record_count: int) -> int:
        """Return the number of steps that training on `record_count` records takes."""
        return max(
            math.ceil(self.epochs * record_count / min(self.batch_size, record_count)),
            self.min_steps,
        )

    def train(
        self,
        network: Network,
        records: Pool,
        generator: torch.Generator,
        checkpoints: Sequence[int] = (),
        population: int = 0,
    ) -> Iterator[Model]:
        """Train `network`, and yield a snapshot at each checkpoint.

        Args:
            network: The network to update in place.
            records: The training records. If `records.x` is [record, view, input], a view is drawn
                for each use of a record.
            generator: The source of randomness, which also determines the device.
            checkpoints: The step counts at which to yield. The default is the last step.
            population: The record count that fixes the sampling rate, for when the true count is
                itself private. The default is the number of `records`.
        """
        x, y = (torch.from_numpy(part).to(generator.device) for part in (records.x, records.y))
        population = population or len(y)
        batch_size = min(self.batch_size, population)
        checkpoints = checkpoints or [self.count_steps(population)]
        decay_steps = (
            self.decay_epochs * population / batch_size if self.decay_epochs else max(checkpoints)
        )
        update = _create_adam_update(network) if self.use_adam else _create_sgd_update(network)
        sample = _sample_shuffled_batches if self.clip is None else sample_poisson_batches
        batches = sample(len(y), batch_size / population, generator)
        for step in range(max(checkpoints)):
            rows = next(batches)
            network.set_gradient(
                _select_inputs(x, rows, generator),
                y[rows],
                clip=self.clip,
                noise=self.noise,
                dropout=self.dropout,
            )
            network.gradient.div_(batch_size)
            if self.l1:
                network.gradient.add_(network.parameters.sign(), alpha=self.l1 / population)
            if self.l2:
                network.gradient.add_(network.parameters, alpha=self.l2 / population)
            decay = (1 - self.final_rate_ratio) * min(step / decay_steps, 1)
            update(self.learning_rate * (1 - decay))
            yield from (network.snapshot() for checkpoint in checkpoints if checkpoint == step + 1)


def train_dense(records: Pool, seed: int, **settings: Any) -> Model:
    """Train a dense network. `settings` are arguments of `TrainingConfig`."""
    return TrainingConfig(**settings)(records, seed)


# On small batches, an optimiser object's bookkeeping costs more than the step itself.
def _create_sgd_update(network: Network) -> Callable[[float], object]:
    return lambda learning_rate: network.parameters.sub_(network.gradient, alpha=learning_rate)


def _create_adam_update(network: Network) -> Callable[[float], object]:
    first_moments, second_moments = ([torch.zeros_like(network.parameters)] for _ in range(2))
    steps = [network.parameters.new_zeros(())]
    return lambda learning_rate: adam(
        [network.parameters], [network.gradient], first_moments, second_moments, [], steps,
        fused=True, lr=learning_rate, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0,
        amsgrad=False, maximize=False,
    )  # fmt: skip


def _select_inputs(x: Tensor, rows: Tensor, generator: torch.Generator) -> Tensor:
    if x.ndim == 2:
        return x.index_select(0, rows)
    views = torch.randint(x.shape[1], rows.shape, generator=generator, device=generator.device)
    return x.flatten(0, 1).index_select(0, rows * x.shape[1] + views).float()


def _sample_shuffled_batches(
    record_count: int, sample_rate: float, generator: torch.Generator
) -> Iterator[Tensor]:
    while True:
        shuffled = torch.randperm(record_count, generator=generator, device=generator.device)
        yield from shuffled.tensor_split(round(1 / sample_rate))


def sample_poisson_batches(
    record_count: int, sample_rate: float, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yield batches that include each record independently, as the privacy accounting assumes."""
    while True:
        draws = torch.rand(record_count, generator=generator, device=generator.device)
        yield (draws < sample_rate).nonzero()[:, 0]


@dataclass(frozen=True)
class Convolutions:
    """Maps flat images to features. Each layer convolves, max-pools 2×2 and applies a ReLU."""

    image_shape: tuple[int, ...]
    layers: tuple[tuple[Floats, Floats], ...]  # weights [out, in, height, width] and biases

    def predict(self, x: Floats) -> Floats:
        layers = [tuple(map(torch.from_numpy, layer)) for layer in self.layers]
        batches = torch.split(torch.from_numpy(np.asarray(x, np.float32)), _CHUNK_ROWS)
        features = []
        for batch in batches:
            images = _reshape_to_images(batch, self.image_shape)
            for weight, bias in layers:
                images = functional.conv2d(images, weight, bias, padding=weight.shape[-1] // 2)
                images = functional.max_pool2d(images, 2).relu_()
            features.append(images.flatten(1))
        return torch.cat(features).numpy()

    def add_to_graph(self, graph: GraphBuilder, x: str) -> str:
        x = graph.add_node("Reshape", x, [-1, *self.image_shape])
        x = graph.add_node("Transpose", x, perm=[0, 3, 1, 2])
        for weight, bias in self.layers:
            x = graph.add_node("Conv", x, weight, bias, pads=[weight.shape[-1] // 2] * 4)
            x = graph.add_node(
                "Relu", graph.add_node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
            )
        return graph.add_node("Flatten", x)


class ConvNetwork:
    """A trainable convolutional network, which implements the `Network` protocol."""

    def __init__(
        self,
        records: Pool,
        channels: Sequence[int],
        kernel_size: int,
        hidden: Sequence[int],
        generator: torch.Generator,
    ) -> None:
        self._shape, self._generator = records.image_shape, generator
        height, width, size = records.image_shape
        # Layers initialise their weights from the global generator.
        torch.manual_seed(generator.initial_seed())
        layers: list[nn.Module] = []
        for outputs in channels:
            layers += [
                nn.Conv2d(size, outputs, kernel_size, padding=kernel_size // 2),
                nn.MaxPool2d(2),
                nn.ReLU(),
            ]
            height, width, size = height // 2, width // 2, outputs
        layers.append(nn.Flatten())
        size *= height * width
        for outputs in hidden:
            layers += [nn.Linear(size, outputs), nn.ReLU()]
            size = outputs
        self.module = nn.Sequential(*layers, nn.Linear(size, records.output_count)).to(
            generator.device
        )
        self.parameters = nn.utils.parameters_to_vector(self.module.parameters()).detach()
        # The module's parameters become views of `self.parameters`.
        nn.utils.vector_to_parameters(self.parameters, self.module.parameters())
        self.gradient = torch.zeros_like(self.parameters)
        self._dp_optimiser: Any = None

    def set_gradient(
        self, x: Tensor, y: Tensor, *, clip: float | None, noise: float, dropout: float
    ) -> None:
        assert not dropout
        if clip is None:
            self.module.zero_grad()
            self._backward(x, y)
        else:
            self._private_backward(x, y, clip, noise)
        gradients = [
            part.grad.flatten() for part in self.module.parameters() if part.grad is not None
        ]
        torch.cat(gradients, out=self.gradient)

    def snapshot(self) -> Model:
        def copy_weights(layer_type: type[nn.Conv2d | nn.Linear]) -> list[tuple[Any, Any]]:
            layers: list[Any] = [layer for layer in self.module if isinstance(layer, layer_type)]
            return copy.deepcopy(
                [(layer.weight.numpy(force=True), layer.bias.numpy(force=True)) for layer in layers]
            )

        head = DenseModel(tuple((weight.T, bias) for weight, bias in copy_weights(nn.Linear)))
        return Chain(Convolutions(self._shape, tuple(copy_weights(nn.Conv2d))), head)

    def _backward(self, x: Tensor, y: Tensor) -> None:
        outputs = self.module(_reshape_to_images(x, self._shape))
        outputs.backward(compute_loss_gradient(outputs.detach(), y))

    def _private_backward(self, x: Tensor, y: Tensor, clip: float, noise: float) -> None:
        if self._dp_optimiser is None:
            grad_sample_module = GradSampleModule(self.module, loss_reduction="sum")
            self._dp_optimiser = DPOptimizer(
                torch.optim.SGD(grad_sample_module.parameters()),
                noise_multiplier=noise,
                max_grad_norm=clip,
                expected_batch_size=None,
                loss_reduction="sum",
                generator=self._generator,
            )
        self._dp_optimiser.zero_grad()
        # Per-record gradients are large, so a batch is processed in chunks. An empty batch is one
        # empty chunk, and still gets noise.
        parts = list(zip(torch.split(x, _CHUNK_ROWS), torch.split(y, _CHUNK_ROWS), strict=True))
        for chunk_number, (inputs, labels) in enumerate(parts, 1):
            with warnings.catch_warnings(action="ignore"):  # about hooks on a first layer
                self._backward(inputs, labels)
            self._dp_optimiser.signal_skip_step(chunk_number < len(parts))
            if not self._dp_optimiser.pre_step():
                self._dp_optimiser.zero_grad()


def _reshape_to_images(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.view(len(x), *shape).permute(0, 3, 1, 2)


def create_small_cnn(
    records: Pool, config: TrainingConfig, generator: torch.Generator
) -> ConvNetwork:
    """Return an untrained convolutional network with the hidden layers of `config`."""
    return ConvNetwork(records, _SMALL_CHANNELS, _SMALL_KERNEL_SIZE, config.hidden, generator)


def train_cnn(records: Pool, seed: int, *, channels: Sequence[int], **settings: Any) -> Model:
    """Train a small convolutional network. `settings` are arguments of `TrainingConfig`."""
    # A small dataset needs as many steps as a large one, and smaller batches make them cheaper.
    max_batch_size = max(len(records) // _MIN_BATCHES, _MIN_BATCH_SIZE)
    settings["batch_size"] = min(settings["batch_size"], max_batch_size)
    config, generator = TrainingConfig(**settings), create_generator(seed)
    network = ConvNetwork(records, channels, _SMALL_KERNEL_SIZE, config.hidden, generator)
    return next(config.train(network, records, generator))
