"""Each call's values and gradients against eager PyTorch's. Many share one job, as its metrics."""

import torch
import torch.nn.functional as F
from support import DATA, ONE, TestCase, plan_for, sgd


def written(x, write):
    x = x.clone()
    write(x)
    return x


def through_views(x):
    x.transpose(1, 2)[:, 1].mul_(3)
    x.view(len(x), -1)[:, 2:20:3] = x[:, 0].clone()
    first, second = x[..., :3], x[..., 3:]
    first += second
    x[x > 1] = 0.25


def behind_autograds_back(x):
    with torch.no_grad():
        x[:, 0].mul_(2)
    x.data[:, 1].add_(1)


def positive(x):
    return x.abs() + 0.5


def indices(x):
    return (x.detach().abs() * 7).long() % 4


# Of x[rows, 4, 6].
POINTWISE = dict(
    arithmetic=lambda x: torch.add(1 - x, x * x, alpha=3) / positive(x) - torch.rsub(x, 2, alpha=2),
    rounded_division=lambda x: (
        x * (x.detach() // 0.3) + x.div(0.3, rounding_mode="trunc") + x % 0.7 + x.fmod(0.7)
    ),
    powers=lambda x: positive(x) ** x + 2**x + x**3 + positive(x).rsqrt() + x.square() + x.exp2(),
    logarithms=lambda x: positive(x).log2() + positive(x).log10() + x.abs().log1p() + x.expm1(),
    angles=lambda x: x.sin() + (x / 4).tan() + x.sinh() + x.cosh() + (x / 9).atanh() + x.erf(),
    rounding=lambda x: x * (x.floor() + x.ceil() + x.round() + x.trunc() + x.sign()) + x.frac(),
    rectifiers=lambda x: (
        F.relu6(5 * x) + F.leaky_relu(x, 0.2) + F.elu(x, 2) + F.selu(x) + F.celu(x, 2)
    ),
    gates=lambda x: (
        F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.mish(x) + F.glu(x).repeat(1, 1, 2)
    ),
    hard=lambda x: F.hardtanh(x) + F.hardswish(3 * x) + F.hardsigmoid(3 * x) + F.softshrink(x),
    soft=lambda x: F.softplus(x, 2, 1) + F.logsigmoid(x) + F.softsign(x) + torch.logaddexp(x, -x),
    bounds=lambda x: (
        x.clamp(-0.5, 0.5) + x.clamp(max=x.flip(1)) + torch.max(x, -x) + x.clamp_min(0)
    ),
    choices=lambda x: torch.where((x > 0) & ~(x >= 1) | (x < -1) ^ (x != x), x, 2.0).masked_fill(
        x <= -2, 7
    ),
    mixing=lambda x: x.lerp(x * x, 0.3) + x.addcmul(x, x, value=2) + x.nan_to_num() + x.isfinite(),
    integers=lambda x: (
        x * ((indices(x) - 2) // 3 + (indices(x) - 2) % 3 + (indices(x) > 1.5) + indices(x) ** 2)
    ),
    narrow_integers=lambda x: x * (indices(x).to(torch.uint8) - 2) / 99,
)
SHAPES = dict(
    axes=lambda x: (
        x.permute(0, 2, 1).mT.movedim(1, 2).unflatten(1, (2, 3)).flatten(2).unsqueeze(1).squeeze(1)
    ),
    pieces=lambda x: (
        torch.stack([*x.unbind(1), x[:, -1]], 2) + torch.cat(x.split([1, 3], 1)[::-1], 1).sum()
    ),
    steps=lambda x: x[:, 1::2, -5:-1:3] + x.narrow(2, 1, 2)[:, :2],
    repeats=lambda x: (
        x.repeat(1, 2, 1) + x.repeat_interleave(2, 1) + x[:, :1].expand(-1, 8, -1) + x.tile(2, 1)
    ),
    turns=lambda x: x.flip(1, 2) + x.roll((1, -2), (1, 2)) + x.tril(1) + x.triu(-1),
    padding=lambda x: (
        sum(F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular"))
        + F.pad(x, (4, -1), value=2)
    ),
    windows=lambda x: x.unfold(2, 3, 2),
    gather=lambda x: x.gather(1, indices(x)) + x.index_select(2, torch.tensor([5, 0, 0, 1, 2, 2])),
    each_row=lambda x: x[torch.arange(len(x)), indices(x)[:, 0, 0] - 4],
    neighbours=lambda x: x[:, torch.tensor([[0], [3]]), torch.tensor([1, -1, 1])],
    apart=lambda x: x.view(-1, 4, 2, 3)[:, torch.tensor([0, 2]), :, torch.tensor([1, 2])].transpose(
        0, 1
    ),
    scatter=lambda x: (
        x.scatter(2, indices(x)[..., :1], 3.0) + x.scatter_add(1, indices(x)[:, :2], x[:, 2:])
    ),
    masked_scatter=lambda x: (
        x.masked_scatter(x > 0, x * x) + x.masked_scatter(x[..., :1] > 0, x.flip(0))
    ),
    one_hot=lambda x: x[..., :4] * F.one_hot(indices(x)[..., 0], 4),
    assignment=lambda x: written(
        x, lambda y: y.__setitem__((slice(None), torch.tensor([3, 1])), x[:, :2] * 2)
    ),
    through_views=lambda x: written(x, through_views),
    behind_autograds_back=lambda x: written(x, behind_autograds_back),
    creation=lambda x: (
        x * torch.arange(1, 4, 0.5)
        + x.new_full((6,), 2)
        + torch.eye(4, 6)
        + torch.linspace(0, 1, 6)
    ),
)
REDUCTIONS = dict(
    sums=lambda x: x.sum((1, 2)) + x.mean(-1).prod(1) + x.logsumexp((1, 2)) + x.cumsum(1)[:, 2, 0],
    extremes=lambda x: x.max(1).values * x.argmax(1) + x.min(1).indices + x.amin(1) + x.argmin(1),
    moments=lambda x: x.var(1) + x.std(1, correction=0) + torch.var_mean(x, 1, unbiased=False)[0],
    norms=lambda x: (
        x.norm(dim=1)
        + x.norm(1, 1)
        + x.norm(3, 1)
        + x.norm(float("inf"), 1)
        + F.normalize(x, dim=2)[:, 0]
    ),
    truth=lambda x: x[:, 0] * ((x > 1).any(1).float() + (x > -1).all(1) + (x > 0).sum(1)),
    integer_sum=lambda x: x * ((indices(x) * 2**40 - 3).sum(1, keepdim=True) % 7),
    softmax=lambda x: x.softmax(1) + x.log_softmax(-1),
    products=lambda x: (
        x @ x.mT
        + torch.einsum("bij,bkj->bik", x, x)
        + torch.baddbmm(x[..., :4], x, x.mT, beta=2, alpha=3)
        + (x @ torch.ones(6))[..., None]
    ),
    layer_norms=lambda x: (
        F.layer_norm(x, (4, 6)) + F.rms_norm(x, (6,)) + F.group_norm(x, 2) + F.instance_norm(x)
    ),
    attention=lambda x: (
        F.scaled_dot_product_attention(x, x, x, is_causal=True)
        + F.scaled_dot_product_attention(x, x, x, x[..., :4], scale=0.3)
    ),
    class_losses=lambda x: (
        F.cross_entropy(x, indices(x)[:, 0], reduction="none")
        + F.nll_loss(x, indices(x)[:, 1], reduction="none")
        + F.cross_entropy(x, x.softmax(1), reduction="none")
    ),
    other_losses=lambda x: (
        F.mse_loss(x, x.flip(1), reduction="none")
        + F.smooth_l1_loss(x, -x, reduction="none")
        + F.binary_cross_entropy_with_logits(x, x.detach().sigmoid().flip(1), reduction="none")
        + F.binary_cross_entropy(x.sigmoid(), (x > 0.3).float(), reduction="none")
    ),
    similarity=lambda x: F.cosine_similarity(x, x.flip(2), dim=1),
)
# Of large values and exact zeros, where a formula's derivative differs from its op's.
EXTREMES = dict(
    binary=lambda x: F.binary_cross_entropy(x.sigmoid(), (x > 9).float(), reduction="none") / 99,
    rectifiers=lambda x: (
        (F.celu(x) + F.elu(x) + F.selu(x) + F.relu(x) + F.leaky_relu(x) + x.abs()) / 99
    ),
    smooth=lambda x: (F.softplus(x) + F.mish(x) + F.logsigmoid(x) + F.gelu(x) + F.silu(x)) / 99,
    sums=lambda x: (torch.logaddexp(x, -x) + x.log_softmax(1) + x.logsumexp(1, True)) / 99,
    kinks=lambda x: (
        (F.hardswish(x) + F.softshrink(x) + F.huber_loss(x, -x, "none") + x.clamp(min=0)) / 99
    ),
    norms=lambda x: (
        (x.norm(dim=2) + F.normalize(x, dim=2)[..., 0] + F.cosine_similarity(x, x + 1, 2)) / 99
    ),
)
KERNEL = torch.linspace(-1, 1, 24).view(2, 1, 3, 4)
IMAGES = dict(
    convolution=lambda x: (
        F.conv2d(x[:, None], KERNEL, padding="same")
        + F.conv1d(x, KERNEL.view(4, 2, 3), padding=2, dilation=2, groups=2)[:, None]
    ),
    transposed=lambda x: F.conv_transpose2d(
        x.view(-1, 2, 3, 4), KERNEL, stride=2, padding=1, output_padding=1
    ),
    pooling=lambda x: (
        F.max_pool2d(x[:, None], 3, 2, 1)
        + F.avg_pool2d(x[:, None], 2)
        + F.adaptive_avg_pool2d(x[:, None], (2, 3))
    ),
    uneven_pooling=lambda x: F.adaptive_avg_pool1d(x, 4) + F.max_pool1d(x, 3, 1),
    resizing=lambda x: sum(
        F.interpolate(x[:, None], (7, 5), mode=mode)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
    ),
    corners=lambda x: (
        F.interpolate(x[:, None], scale_factor=1.5, mode="bilinear", align_corners=True)
        + F.pixel_shuffle(x.view(-1, 4, 2, 3), 2).mean((2, 3), keepdim=True)
    ),
)


def many_indices(x):
    """More along the axis than are written one by one, and most of them twice."""
    return indices(x).flatten(1)[..., None].expand(-1, -1, 6)


def scattered(x, reduce, include_self):
    updates = x.repeat(1, 6, 1) * torch.linspace(0.8, 1.2, 24)[:, None]
    return x.scatter_reduce(1, many_indices(x) % 3, updates, reduce, include_self=include_self)


def rotated(x):
    pairs = torch.view_as_complex(x.reshape(-1, 4, 3, 2))
    turns = torch.polar(torch.ones(4, 3), x[..., :3]) * TURNS[:4].view(1, 4, 3)
    return torch.view_as_real(pairs * turns.conj() + pairs).flatten(2)


def unpooled(x):
    largest, places = F.max_pool2d(x[:, None], 3, 1, 1, return_indices=True)
    return F.max_unpool2d(largest, places, 3, 1, 1) + places / 9


TURNS = torch.polar(torch.ones(9, 3), torch.arange(27.0).view(9, 3))
WRITES = dict(
    reductions=lambda x: sum(
        scattered(x, reduce, include_self)
        for reduce in ("sum", "mean", "amax", "amin")
        for include_self in (True, False)
    ),
    product=lambda x: scattered(x.tanh(), "prod", False),
    ties=lambda x: scattered(x - x.detach(), "amax", True),
    two_indices=lambda x: x.index_put(
        (torch.arange(len(x))[:, None], indices(x)[:, 0]), x.mT[..., :1].expand(-1, 6, 6), True
    ),
    diagonals=lambda x: written(x, lambda y: y.diagonal(1, 1, 2).mul_(x.diagonal(-3, 2, 1).sum())),
    unpooled=unpooled,
    adaptive=lambda x: F.adaptive_max_pool2d(x, (3, 4)),
    divisor=lambda x: F.avg_pool2d(x[:, None], 3, 2, 1, ceil_mode=True, divisor_override=5),
    grid=lambda x: sum(
        F.grid_sample(x[:, None], x.view(-1, 4, 3, 2), mode, padding, align_corners=False)
        for mode in ("bilinear", "nearest", "bicubic")
        for padding in ("zeros", "border", "reflection")
    ),
    bits=lambda x: x * (((indices(x) - 2) & 5 | indices(x) << 3) ^ (-7 * indices(x) >> 1)) / 9,
    rotary=rotated,
    ranks=lambda x: (
        x.median(1).values
        + x.kthvalue(2, 1).values
        + torch.bucketize(x[:, 0].clone(), KERNEL.flatten())
    ),
    # Their derivatives read their own results, or call the op again.
    own_derivatives=lambda x: (
        x.hypot(x.flip(1)) + x.copysign(x.flip(2)) + x.select_scatter(x[:, 0] * 2, 1, 2)
    ),
    distances=lambda x: sum(torch.cdist(x, x.flip(2) + 1, p) for p in (1, 2, 3, float("inf"))),
    statistics=lambda x: sum(torch.native_layer_norm(x, (6,), None, None, 1e-5)),
    bags=lambda x: sum(
        F.embedding_bag(indices(x)[:, 0], x.mean(0), mode=mode, padding_idx=1)
        for mode in ("sum", "mean", "max")
    ),
)


def weighed(y):
    """A number that each element has a share of its own in."""
    flat = y.reshape(len(y), -1)
    return (flat * torch.arange(flat.shape[1]).add(1).sin()).mean()


class OpsTest(TestCase):
    def check(self, calls, layout):
        torch.manual_seed(0)
        model = torch.nn.ParameterDict({name: torch.randn(4, 6) / 2 for name in calls})
        batch = {"x": torch.randn(5, 4, 6)}

        def loss(model, batch):
            terms = {name: weighed(call(batch["x"] + model[name])) for name, call in calls.items()}
            return sum(terms.values()), terms

        with plan_for(model, sgd(model), loss, layout, batch).launch() as job:
            wanted = {name: term.item() for name, term in loss(model, batch)[1].items()}
            job.check(batch)
            self.assert_same(job.step(batch).metrics, wanted)

    def test_pointwise(self):
        self.check(POINTWISE, DATA)

    def test_shapes(self):
        self.check(SHAPES, ONE)

    def test_reductions(self):
        self.check(REDUCTIONS, DATA)

    def test_extremes(self):
        def extreme(call):
            return lambda x: call(x * torch.tensor([[0], [1], [30], [99]]))

        self.check(
            {name: extreme(call) for name, call in EXTREMES.items()}, ONE | dict(microbatches=2)
        )

    def test_writes_and_searches(self):
        self.check(WRITES, DATA)

    def test_metrics_of_a_batch_that_cannot_be_split(self):
        def sorts_all(x):
            return x.flatten().sort().values.view_as(x) + x

        self.check({"sorts_all": sorts_all}, DATA)

    def test_images(self):
        self.check(IMAGES, DATA)
