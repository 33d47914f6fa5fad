"""Message passing, segment reductions, point clouds, quaternions, rendering and radial bases."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty


def _tiles(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def _accumulator(*shape):
    return torch.zeros(shape, dtype=torch.float32)


def _load(x):
    """A float32 copy, read through the tensor's own strides and offset."""
    view = x.as_strided(x.shape, x.stride(), x.storage_offset())
    return torch.empty(x.shape, dtype=torch.float32).copy_(view)


def _dot(a, b):
    return (a * b).sum(-1, keepdim=True)


def _segment_sum(values, segment, count):
    return values.new_zeros(count, *values.shape[1:]).index_add(0, segment, values)


# Message passing

WEIGHTED_GRAPH = "(n,d),(e),index[n](e),index[n](e)"
GRAPHS = [{"n": 32, "e": 128, "d": 16}, {"n": 50, "e": 333, "d": 24}]


def _propagate(x, weight, source, target):
    out = _accumulator(*x.shape)
    for edges in _tiles(len(source), 128):
        out.index_add_(0, target[edges], x[source[edges]].float() * weight[edges, None].float())
    return out


def _edge_dots(a, b, source, target):
    out = torch.empty(len(source), dtype=torch.float32)
    for edges in _tiles(len(source), 128):
        out[edges] = (a[source[edges]].float() * b[target[edges]].float()).sum(1)
    return out


def _weighted_messages(x, weight, source, target):
    return _segment_sum(x[source] * weight[:, None], target, len(x))


@correct
def weighted_message_passing():
    class Propagate(Function):
        @staticmethod
        def forward(ctx, x, weight, source, target):
            ctx.save_for_backward(x, weight, source, target)
            return _propagate(x, weight, source, target).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            x, weight, source, target = ctx.saved_tensors
            dx = dweight = None
            if ctx.needs_input_grad[0]:
                dx = _propagate(grad, weight, target, source).to(x.dtype)
            if ctx.needs_input_grad[1]:
                dweight = _edge_dots(x, grad, source, target).to(weight.dtype)
            return dx, dweight, None, None

    return Op(Propagate.apply, _weighted_messages, WEIGHTED_GRAPH, GRAPHS)


@faulty
def message_passing_permutes_weight_gradient():
    """The edge weights' gradient is returned in sorted order, not in the caller's edge order."""

    class Propagate(Function):
        @staticmethod
        def forward(ctx, x, weight, source, target):
            # Sorted edges write to neighbouring rows.
            order = target.argsort(stable=True)
            edges = weight[order], source[order], target[order]
            ctx.save_for_backward(x, *edges)
            return _propagate(x, *edges).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            x, weight, source, target = ctx.saved_tensors
            dx, dweight = (
                _propagate(grad, weight, target, source),
                _edge_dots(x, grad, source, target),
            )
            return dx.to(x.dtype), dweight.to(x.dtype), None, None

    return Op(Propagate.apply, _weighted_messages, WEIGHTED_GRAPH, GRAPHS)


@correct
def degree_normalised_convolution():
    def spread(x, scale, source, target):
        scaled = x.float() * scale
        out = scaled.clone(memory_format=torch.contiguous_format)
        for edges in _tiles(len(source), 256):
            out.index_add_(0, target[edges], scaled[source[edges]])
        return (out * scale).to(x.dtype)

    class Convolution(Function):
        @staticmethod
        def forward(ctx, x, source, target):
            # The self loop keeps every degree above zero.
            scale = (torch.bincount(target, minlength=len(x)) + 1).float().rsqrt()[:, None]
            ctx.save_for_backward(scale, source, target)
            return spread(x, scale, source, target)

        @staticmethod
        def backward(ctx, grad):
            scale, source, target = ctx.saved_tensors
            return spread(grad, scale, target, source), None, None

    def like(x, source, target):
        degree = (_segment_sum(torch.ones_like(target), target, len(x)) + 1).to(x.dtype)
        weight = degree[source].rsqrt() * degree[target].rsqrt()
        return _weighted_messages(x, weight, source, target) + x / degree[:, None]

    return Op(Convolution.apply, like, "(n,d),index[n](e),index[n](e)", GRAPHS)


def _attended_messages(x, score, source, target):
    top = score.new_full((len(x),), -torch.inf).scatter_reduce(0, target, score.detach(), "amax")
    p = (score - top[target]).exp()
    return _weighted_messages(x, p / _segment_sum(p, target, len(x))[target], source, target)


def _attention_grads(x, p, source, target, grad):
    dp = _edge_dots(x, grad, source, target)
    dscore = p * (dp - _segment_sum(p * dp, target, len(x))[target])
    return _propagate(grad, p, target, source).to(x.dtype), dscore.to(x.dtype), None, None


@correct
def online_edge_softmax_aggregation():
    class Attend(Function):
        @staticmethod
        def forward(ctx, x, score, source, target):
            # A finite start, since a node with no edge yet would subtract -inf from itself.
            top = torch.full((len(x),), torch.finfo(torch.float32).min, dtype=torch.float32)
            total = _accumulator(len(x))
            for edges in _tiles(len(score), 256):
                s, node = score[edges].float(), target[edges]
                new_top = top.scatter_reduce(0, node, s, "amax")
                total *= (top - new_top).exp()
                total.index_add_(0, node, (s - new_top[node]).exp())
                top = new_top
            ctx.save_for_backward(x, score, source, target, top, total)
            p = (score.float() - top[target]).exp() / total[target]
            return _propagate(x, p, source, target).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            x, score, source, target, top, total = ctx.saved_tensors
            p = (score.float() - top[target]).exp() / total[target]
            return _attention_grads(x, p, source, target, grad)

    return Op(Attend.apply, _attended_messages, WEIGHTED_GRAPH, GRAPHS)


@faulty
def edge_softmax_shifts_by_global_maximum():
    """One maximum serves the whole graph, so nodes whose scores lie far below it get nothing."""

    class Attend(Function):
        @staticmethod
        def forward(ctx, x, score, source, target):
            p = (score.float() - score.max().float()).exp()
            p /= _segment_sum(p, target, len(x))[target] + 1e-16
            ctx.save_for_backward(x, p, source, target)
            return _propagate(x, p, source, target).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            return _attention_grads(*ctx.saved_tensors, grad)

    return Op(Attend.apply, _attended_messages, WEIGHTED_GRAPH, GRAPHS)


@faulty
def edge_differences_ignore_storage_offset():
    """The forward addresses node features from the start of their storage, not of the view."""

    class Differences(Function):
        @staticmethod
        def forward(ctx, x, source, target):
            nodes = x.as_strided(x.shape, x.stride(), 0)
            out = torch.empty(len(source), x.shape[1], dtype=x.dtype)
            for edges in _tiles(len(source), 128):
                out[edges] = nodes[source[edges]].float() - nodes[target[edges]].float()
            ctx.save_for_backward(source, target)
            ctx.shape = x.shape
            return out

        @staticmethod
        def backward(ctx, grad):
            source, target = ctx.saved_tensors
            g = _load(grad)
            dx = _accumulator(*ctx.shape).index_add_(0, source, g).index_add_(0, target, -g)
            return dx.to(grad.dtype), None, None

    def like(x, source, target):
        return x[source] - x[target]

    return Op(Differences.apply, like, "(n,d),index[n](e),index[n](e)", GRAPHS)


# Segment reductions, each into a tensor of node states

SEGMENTS = "(n,d),(e,d),index[n](e)"


def _plus_segment_mean(state, values, segment):
    count = _segment_sum(torch.ones_like(segment), segment, len(state)).clamp(min=1)
    return state + _segment_sum(values, segment, len(state)) / count[:, None]


def _segment_max(state, values, segment):
    return state.scatter_reduce(0, segment[:, None].expand_as(values), values, "amax")


@correct
def residual_segment_mean():
    class Mean(Function):
        @staticmethod
        def forward(ctx, state, values, segment):
            count = torch.bincount(segment, minlength=len(state)).clamp(min=1)
            total = _accumulator(*state.shape)
            for rows in _tiles(len(values), 128):
                total.index_add_(0, segment[rows], _load(values[rows]))
            ctx.save_for_backward(segment, count)
            return (state.float() + total / count[:, None]).to(state.dtype)

        @staticmethod
        def backward(ctx, grad):
            segment, count = ctx.saved_tensors
            share = (grad.float() / count[:, None]).to(grad.dtype)
            return grad, share[segment], None

    return Op(Mean.apply, _plus_segment_mean, SEGMENTS, GRAPHS)


@faulty
def segment_mean_saves_counts_as_bytes():
    """The counts are saved for the backward as uint8, which wraps past 255 members."""

    class Mean(Function):
        @staticmethod
        def forward(ctx, state, values, segment):
            count = torch.bincount(segment, minlength=len(state))
            total = _segment_sum(_load(values), segment, len(state))
            ctx.save_for_backward(segment, count.to(torch.uint8))
            return (state.float() + total / count.clamp(min=1)[:, None]).to(state.dtype)

        @staticmethod
        def backward(ctx, grad):
            segment, count = ctx.saved_tensors
            dvalues = torch.empty(len(segment), grad.shape[1], dtype=grad.dtype)
            for rows in _tiles(len(segment), 128):
                node = segment[rows]
                dvalues[rows] = grad[node].float() / count[node, None].float().clamp(min=1)
            return grad, dvalues, None

    return Op(Mean.apply, _plus_segment_mean, SEGMENTS, GRAPHS)


@faulty
def sorted_segment_sum_stores_across_tiles():
    """Each tile stores its runs' sums, so a segment that spans two tiles keeps only the last."""

    class Sum(Function):
        @staticmethod
        def forward(ctx, state, values, segment):
            keys, order = segment.sort(stable=True)
            total = _accumulator(*state.shape)
            for rows in _tiles(len(keys), 256):
                nodes, run = keys[rows].unique_consecutive(return_inverse=True)
                total[nodes] = _segment_sum(values[order[rows]].float(), run, len(nodes))
            ctx.save_for_backward(segment)
            return (state.float() + total).to(state.dtype)

        @staticmethod
        def backward(ctx, grad):
            return grad, grad[ctx.saved_tensors[0]], None

    def like(state, values, segment):
        return state.index_add(0, segment, values)

    usual = [{"n": 16, "e": 64, "d": 32}, {"n": 40, "e": 200, "d": 10}]
    return Op(Sum.apply, like, SEGMENTS, usual)


def _running_max(state, values, segment):
    top = _load(state)
    for rows in _tiles(len(values), 128):
        block = values[rows].float()
        top.scatter_reduce_(0, segment[rows, None].expand_as(block), block, "amax")
    return top.to(state.dtype)


@correct
def segment_max_splits_ties():
    class Max(Function):
        @staticmethod
        def forward(ctx, state, values, segment):
            top = _running_max(state, values, segment)
            ctx.save_for_backward(state, values, segment, top)
            return top

        @staticmethod
        def backward(ctx, grad):
            state, values, segment, top = ctx.saved_tensors
            kept, won = state == top, values == top[segment]
            winners = _segment_sum(won.int(), segment, len(state)) + kept
            share = (grad.float() / winners).to(grad.dtype)
            return torch.where(kept, share, 0), torch.where(won, share[segment], 0), None

    return Op(Max.apply, _segment_max, SEGMENTS, GRAPHS)


@faulty
def segment_max_pays_every_tie_in_full():
    """Every member equal to its segment's maximum receives the whole gradient."""

    class Max(Function):
        @staticmethod
        def forward(ctx, state, values, segment):
            top = _running_max(state, values, segment)
            ctx.save_for_backward(state, values, segment, top)
            return top

        @staticmethod
        def backward(ctx, grad):
            state, values, segment, top = ctx.saved_tensors
            dvalues = torch.where(values == top[segment], grad[segment], 0)
            return torch.where(state == top, grad, 0), dvalues, None

    return Op(Max.apply, _segment_max, SEGMENTS, GRAPHS)


# Quaternions and point clouds


def _hamilton(a, b):
    (aw, ax, ay, az), (bw, bx, by, bz) = a.unbind(-1), b.unbind(-1)
    w = aw * bw - ax * bx - ay * by - az * bz
    x = aw * bx + ax * bw + ay * bz - az * by
    y = aw * by - ax * bz + ay * bw + az * bx
    z = aw * bz + ax * by - ay * bx + az * bw
    return torch.stack([w, x, y, z], -1)


def _conjugate(q):
    return torch.cat([q[..., :1], -q[..., 1:]], -1)


def _vector_form_product(a, b):
    s, u, t, v = a[..., :1], a[..., 1:], b[..., :1], b[..., 1:]
    return torch.cat([s * t - _dot(u, v), s * v + t * u + torch.linalg.cross(u, v)], -1)


@correct
def quaternion_product():
    class Product(Function):
        @staticmethod
        def forward(a, b):
            return _vector_form_product(_load(a), _load(b)).to(a.dtype)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            g, a, b = map(_load, (grad, *ctx.saved_tensors))
            da, db = _vector_form_product(g, _conjugate(b)), _vector_form_product(_conjugate(a), g)
            return da.to(grad.dtype), db.to(grad.dtype)

    return Op(Product.apply, _hamilton, "(...,n,4),(...,n,4)", [{"n": 64}, {"n": 1000}])


@faulty
def quaternion_product_treated_as_commutative():
    """The right factor's gradient has the conjugate on the wrong side of the product."""

    class Product(Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return _vector_form_product(_load(a), _load(b)).to(a.dtype)

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return tuple(
                _vector_form_product(_load(grad), _conjugate(_load(other))).to(grad.dtype)
                for other in (b, a)
            )

    return Op(Product.apply, _hamilton, "(n,4),(n,4)", [{"n": 32}, {"n": 257}])


@correct
def quaternion_sandwich_on_points():
    def rotate(w, v, p):
        return (w * w - _dot(v, v)) * p + 2 * (_dot(v, p) * v + w * torch.linalg.cross(v, p))

    class Rotate(Function):
        @staticmethod
        def forward(ctx, q, points):
            w, v = _load(q)[:, None].split([1, 3], 2)
            out = torch.empty(points.shape, dtype=points.dtype)
            for block in _tiles(points.shape[1], 256):
                out[:, block] = rotate(w, v, _load(points[:, block]))
            ctx.save_for_backward(q, points)
            return out

        @staticmethod
        def backward(ctx, grad):
            q, points = ctx.saved_tensors
            w, v = _load(q)[:, None].split([1, 3], 2)
            dq, dpoints = _accumulator(*q.shape), torch.empty_like(points)
            for block in _tiles(points.shape[1], 256):
                p, g = _load(points[:, block]), _load(grad[:, block])
                dpoints[:, block] = rotate(w, -v, g)
                along, torque = _dot(p, g), torch.linalg.cross(p, g)
                dq[:, :1] += (w * along + _dot(v, torque)).sum(1)
                dq[:, 1:] += (_dot(v, g) * p + _dot(v, p) * g - along * v + w * torque).sum(1)
            return (2 * dq).to(q.dtype), dpoints

    def like(q, points):
        q = q[:, None]
        return _hamilton(_hamilton(q, F.pad(points, (1, 0))), _conjugate(q))[..., 1:]

    return Op(Rotate.apply, like, "(b,4),(b,n,3)", [{"b": 2, "n": 256}, {"b": 5, "n": 300}])


@correct
def masked_point_cloud_centring():
    def centre(x, keep):
        keep = keep[..., None]
        total = _accumulator(len(x), 1, 3)
        for block in _tiles(x.shape[1], 128):
            total += torch.where(keep[:, block], x[:, block].float(), 0).sum(1, keepdim=True)
        centroid = total / keep.sum(1, keepdim=True).clamp(min=1)
        return torch.where(keep, x.float() - centroid, 0).to(x.dtype)

    class Centre(Function):
        @staticmethod
        def forward(ctx, points, keep):
            ctx.save_for_backward(keep)
            return centre(points, keep)

        @staticmethod
        def backward(ctx, grad):
            # An orthogonal projection is its own adjoint.
            return centre(grad, *ctx.saved_tensors), None

    def like(points, keep):
        keep = keep[..., None]
        centroid = (points * keep).sum(1, keepdim=True) / keep.sum(1, keepdim=True).clamp(min=1)
        return (points - centroid) * keep

    return Op(Centre.apply, like, "(b,n,3),mask(b,n)", [{"b": 4, "n": 128}, {"b": 3, "n": 200}])


@faulty
def affine_transform_keeps_points_in_shared_scratch():
    """The backward reads the points from a scratch buffer that a later call overwrites."""
    scratch = {}

    class Transform(Function):
        @staticmethod
        def forward(ctx, points, matrix):
            if points.shape not in scratch:
                scratch.clear()
                scratch[points.shape] = torch.ones(len(points), 4, dtype=torch.float32)
            ctx.homogeneous = scratch[points.shape]
            ctx.homogeneous[:, :3] = points
            ctx.save_for_backward(matrix)
            return (ctx.homogeneous @ matrix.float().T).to(points.dtype)

        @staticmethod
        def backward(ctx, grad):
            (matrix,) = ctx.saved_tensors
            g = _load(grad)
            dpoints, dmatrix = g @ matrix[:, :3].float(), g.T @ ctx.homogeneous
            return dpoints.to(grad.dtype), dmatrix.to(grad.dtype)

    def like(points, matrix):
        return points @ matrix[:, :3].T + matrix[:, 3]

    return Op(Transform.apply, like, "(n,3),(3,4)", [{"n": 128}, {"n": 1000}])


# Volume rendering

RAYS = "positive(r,s),constant+positive(r,s),(r,s,3)"


def _sum_before(x):
    # Shifted, because taking each term off an inclusive sum cancels behind an opaque sample.
    return F.pad(x.cumsum(1), (1, 0))[:, :-1]


def _render(density, step, colour):
    depth = density * step
    # Autograd takes the slope of expm1 as its result plus one, which cancels at great depth.
    opacity = torch.where(depth < 1, -torch.expm1(-depth), 1 - (-depth).exp())
    weight = (-_sum_before(depth)).exp() * opacity
    return (weight[..., None] * colour).sum(1)


def _render_grads(density, step, colour, in_front, grad):
    depth, g = density.float() * step.float(), grad.float()[:, None]
    transmittance = (-in_front).exp()
    weight = transmittance * -torch.expm1(-depth)
    shade = (colour.float() * g).sum(2)
    behind = _sum_before((weight * shade).flip(1)).flip(1)
    ddensity = (transmittance * (-depth).exp() * shade - behind) * step.float()
    return ddensity.to(grad.dtype), None, (weight[..., None] * g).to(grad.dtype)


@correct
def chunked_volume_rendering():
    class Render(Function):
        @staticmethod
        def forward(ctx, density, step, colour):
            pixel, carried = _accumulator(len(density), 3), _accumulator(len(density), 1)
            for chunk in _tiles(density.shape[1], 32):
                depth = density[:, chunk].float() * step[:, chunk].float()
                weight = (-carried - _sum_before(depth)).exp() * -torch.expm1(-depth)
                pixel += (weight[..., None] * colour[:, chunk].float()).sum(1)
                carried += depth.sum(1, keepdim=True)
            ctx.save_for_backward(density, step, colour)
            return pixel.to(colour.dtype)

        @staticmethod
        def backward(ctx, grad):
            density, step, colour = ctx.saved_tensors
            in_front = _sum_before(density.float() * step.float())
            return _render_grads(density, step, colour, in_front, grad)

    return Op(Render.apply, _render, RAYS, [{"r": 16, "s": 64}, {"r": 7, "s": 45}])


@faulty
def volume_rendering_carries_one_chunk():
    """The optical depth carried between chunks is replaced, not added to, after each chunk."""

    class Render(Function):
        @staticmethod
        def forward(ctx, density, step, colour):
            depth = _load(density) * _load(step)
            in_front, carried = torch.empty_like(depth), 0.0
            for chunk in _tiles(depth.shape[1], 32):
                in_front[:, chunk] = carried + _sum_before(depth[:, chunk])
                carried = depth[:, chunk].sum(1, keepdim=True)
            ctx.save_for_backward(density, step, colour, in_front)
            weight = (-in_front).exp() * -torch.expm1(-depth)
            return (weight[..., None] * colour.float()).sum(1).to(colour.dtype)

        @staticmethod
        def backward(ctx, grad):
            return _render_grads(*ctx.saved_tensors, grad)

    return Op(Render.apply, _render, RAYS, [{"r": 16, "s": 32}, {"r": 64, "s": 64}])


# Radial basis features


@correct
def gaussian_radial_basis():
    def standardised(r, centre, width):
        # The Gaussian is zero long before the clamp, which keeps 0 * inf out of the backward.
        return ((r[:, None].float() - centre.float()) / width.float()).clamp(-30, 30)

    class Gaussians(Function):
        @staticmethod
        def forward(ctx, r, centre, width):
            out = torch.empty(len(r), len(centre), dtype=r.dtype)
            for rows in _tiles(len(r), 128):
                out[rows] = (-0.5 * standardised(r[rows], centre, width).square()).exp()
            ctx.save_for_backward(r, centre, width)
            return out

        @staticmethod
        def backward(ctx, grad):
            r, centre, width = ctx.saved_tensors
            dr = torch.empty(len(r), dtype=r.dtype)
            dcentre, dwidth = _accumulator(len(centre)), _accumulator(len(centre))
            for rows in _tiles(len(r), 128):
                z = standardised(r[rows], centre, width)
                slope = grad[rows].float() * (z * (-0.5 * z * z).exp()) / width.float()
                dr[rows] = -slope.sum(1)
                dcentre += slope.sum(0)
                dwidth += (slope * z).sum(0)
            return dr, dcentre.to(r.dtype), dwidth.to(r.dtype)

    def like(r, centre, width):
        return (-0.5 * ((r[:, None] - centre) / width).square()).exp()

    usual = [{"e": 128, "k": 16}, {"e": 300, "k": 50}]
    return Op(Gaussians.apply, like, "(e),(k),positive(k)", usual)


@faulty
def inverse_quadratic_basis_drops_leftover_rows():
    """The centres' gradient is split over equal shares of rows, and the remainder is left out."""

    class Basis(Function):
        @staticmethod
        def forward(ctx, r, centre):
            ctx.save_for_backward(r, centre)
            return (1 + (r.float()[:, None] - centre.float()).square()).reciprocal().to(r.dtype)

        @staticmethod
        def backward(ctx, grad):
            r, centre = map(_load, ctx.saved_tensors)
            gap = r[:, None] - centre
            value = (1 + gap.square()).reciprocal()
            slope = 2 * grad.float() * (gap * value) * value
            programs = min(8, math.ceil(len(r) / 64))
            share = len(r) // programs
            partial = torch.empty(programs, len(centre), dtype=torch.float32)
            for program in range(programs):
                partial[program] = slope[program * share : (program + 1) * share].sum(0)
            return -slope.sum(1).to(grad.dtype), partial.sum(0).to(grad.dtype)

    def like(r, centre):
        return 1 / (1 + (r[:, None] - centre).square())

    usual = [{"e": 50, "k": 8}, {"e": 256, "k": 32}, {"e": 1000, "k": 20}]
    return Op(Basis.apply, like, "(e),(k)", usual)


@faulty
def cosine_cutoff_slope_continues_past_radius():
    """The backward masks the envelope beyond the cutoff radius but not the envelope's slope."""
    radius = 5.0
    frequency = math.pi / radius

    def envelope(r):
        return torch.where(r < radius, 0.5 * (torch.cos(r * frequency) + 1), 0)

    class Cutoff(Function):
        @staticmethod
        def forward(ctx, r, features):
            ctx.save_for_backward(r, features)
            return (envelope(r.float())[:, None] * features.float()).to(r.dtype)

        @staticmethod
        def backward(ctx, grad):
            g, r, features = map(_load, (grad, *ctx.saved_tensors))
            dr = -0.5 * frequency * torch.sin(r * frequency) * (g * features).sum(1)
            return dr.to(grad.dtype), (g * envelope(r)[:, None]).to(grad.dtype)

    def like(r, features):
        return envelope(r)[:, None] * features

    return Op(Cutoff.apply, like, "positive(e),(e,k)", [{"e": 64, "k": 16}, {"e": 200, "k": 20}])
