"""Contrastive, ranking and preference losses, similarity scores, embeddings and feature crosses."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half

IGNORE = -100


def _tiles(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def _accumulator(*shape):
    return torch.zeros(shape, dtype=torch.float32)


def _load(x):
    """A float32 copy, read through the tensor's own strides and offset."""
    view = x.as_strided(x.shape, x.stride(), x.storage_offset())
    return torch.empty(x.shape, dtype=torch.float32).copy_(view)


def _online_softmax(q, k, scale):
    # The maximum and the sum stay apart: added together, a large maximum swallows the log.
    top = torch.full((len(q),), -torch.inf, dtype=torch.float32)
    total = _accumulator(len(q))
    for cols in _tiles(len(k), 64):
        logits = q @ k[cols].T * scale
        new_top = torch.maximum(top, logits.amax(1))
        total = total * (top - new_top).exp() + (logits - new_top[:, None]).exp().sum(1)
        top = new_top
    return top, total


# Contrastive losses


def _info_nce(q, k, target):
    total = F.cross_entropy(q @ k.T * 0.5, target, reduction="sum")
    return total / (target != IGNORE).sum().clamp(min=1)


def _info_nce_rows(q, k, target):
    top, total = _online_softmax(q, k, 0.5)
    positive = _accumulator(len(q))
    for cols in _tiles(len(k), 64):
        hit = target[:, None] == torch.arange(cols.start, cols.stop)
        positive += torch.where(hit, q @ k[cols].T * 0.5, 0).sum(1)
    return torch.where(target != IGNORE, (top - positive) + total.log(), 0), top, total


def _info_nce_grads(q, k, target, top, total, factor):
    q32, k32 = _load(q), _load(k)
    dq, dk = _accumulator(*q.shape), torch.empty(k.shape, dtype=k.dtype)
    for cols in _tiles(len(k), 64):
        p = (q32 @ k32[cols].T * 0.5 - top[:, None]).exp() / total[:, None]
        hit = target[:, None] == torch.arange(cols.start, cols.stop)
        ds = torch.where(target[:, None] != IGNORE, p - hit.float(), 0) * (factor * 0.5)
        dq += ds @ k32[cols]
        dk[cols] = ds.T @ q32
    return dq.to(q.dtype), dk, None


@correct
def streamed_info_nce():
    class InfoNCE(Function):
        @staticmethod
        def forward(ctx, q, k, target):
            rows, top, total = _info_nce_rows(_load(q), _load(k), target)
            ctx.count = max(int((target != IGNORE).sum()), 1)
            ctx.save_for_backward(q, k, target, top, total)
            return (rows / ctx.count).sum().to(q.dtype)

        @staticmethod
        def backward(ctx, grad):
            return _info_nce_grads(*ctx.saved_tensors, grad.float() / ctx.count)

    usual = [{"n": 32, "m": 128, "d": 32}, {"n": 17, "m": 100, "d": 48}]
    return Op(InfoNCE.apply, _info_nce, "(n,d),(m,d),label[m](n)", usual)


@faulty
def info_nce_counts_ignored_queries():
    """The backward averages over all queries, the forward only over those with a positive."""

    class InfoNCE(Function):
        @staticmethod
        def forward(ctx, q, k, target):
            rows, top, total = _info_nce_rows(_load(q), _load(k), target)
            ctx.save_for_backward(q, k, target, top, total)
            return (rows / (target != IGNORE).sum().clamp(min=1)).sum().to(q.dtype)

        @staticmethod
        def backward(ctx, grad):
            q, k, target, top, total = ctx.saved_tensors
            return _info_nce_grads(q, k, target, top, total, grad.float() / target.numel())

    usual = [{"n": 32, "m": 128, "d": 32}, {"n": 64, "m": 64, "d": 64}]
    return Op(InfoNCE.apply, _info_nce, "(n,d),(m,d),label[m](n)", usual)


@faulty
def two_way_contrastive_column_sums_by_row():
    """The backward looks up the column softmax's denominator by row instead of by column."""

    class TwoWay(Function):
        @staticmethod
        def forward(ctx, image, text):
            a, b = _load(image), _load(text)
            row_top, row_total = _online_softmax(a, b, 0.25)
            col_top, col_total = _online_softmax(b, a, 0.25)
            matched = (a * b).sum(1) * 0.25
            ctx.save_for_backward(image, text, row_top, row_total, col_top, col_total)
            both = (row_top - matched) + (col_top - matched) + (row_total * col_total).log()
            return (both.mean() / 2).to(image.dtype)

        @staticmethod
        def backward(ctx, grad):
            image, text, row_top, row_total, col_top, col_total = ctx.saved_tensors
            a, b = _load(image), _load(text)
            da, db = -2 * b, -2 * a
            for rows in _tiles(len(a), 64):
                logits = a[rows] @ b.T * 0.25
                p = (logits - row_top[rows, None]).exp() / row_total[rows, None]
                p += (logits - col_top).exp() / col_total[rows, None]
                da[rows] += p @ b
                db += p.T @ a[rows]
            factor = grad.float() * 0.25 / (2 * len(a))
            return (da * factor).to(image.dtype), (db * factor).to(text.dtype)

    def like(image, text):
        logits, target = image @ text.T * 0.25, torch.arange(len(image))
        return (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2

    return Op(TwoWay.apply, like, "(n,d),(n,d)", [{"n": 16, "d": 32}, {"n": 128, "d": 64}])


@correct
def sigmoid_pair_loss():
    def margins(a, b, bias, rows):
        matched = torch.arange(rows.start, rows.stop)[:, None] == torch.arange(len(b))
        sign = matched.float() * 2 - 1
        return sign * (a[rows] @ b.T + bias), sign

    class SigmoidPairs(Function):
        @staticmethod
        def forward(ctx, image, text, bias):
            a, b = _load(image), _load(text)
            loss = torch.empty(len(a), dtype=image.dtype)
            for rows in _tiles(len(a), 32):
                z, _ = margins(a, b, bias.float(), rows)
                loss[rows] = ((-z).clamp(min=0) + (-z.abs()).exp().log1p()).mean(1)
            ctx.save_for_backward(image, text, bias)
            return loss

        @staticmethod
        def backward(ctx, grad):
            a, b, bias = map(_load, ctx.saved_tensors)
            da, db, dbias = torch.empty_like(a), torch.zeros_like(b), _accumulator(1)
            for rows in _tiles(len(a), 32):
                z, sign = margins(a, b, bias, rows)
                ds = -sign * torch.sigmoid(-z) * (grad[rows, None].float() / len(b))
                da[rows] = ds @ b
                db += ds.T @ a[rows]
                dbias += ds.sum()
            return da.to(grad.dtype), db.to(grad.dtype), dbias.to(grad.dtype)

    def like(image, text, bias):
        sign = 2 * torch.eye(len(image), dtype=image.dtype) - 1
        return -F.logsigmoid(sign * (image @ text.T + bias)).mean(1)

    usual = [{"n": 32, "d": 64}, {"n": 70, "d": 24}]
    return Op(SigmoidPairs.apply, like, "(n,d),(n,d),(1)", usual)


# Ranking and preference losses


@correct
def pairwise_logistic_ranking():
    class RankNet(Function):
        @staticmethod
        def forward(ctx, scores, grades):
            s = _load(scores)
            loss, lambdas = _accumulator(len(s)), torch.zeros_like(s)
            for rows in _tiles(s.shape[1], 64):
                ahead = grades[:, rows, None] > grades[:, None, :]
                gap = s[:, rows, None] - s[:, None, :]
                loss += torch.where(ahead, -F.logsigmoid(gap) / s.shape[1], 0).sum((1, 2))
                pull = torch.where(ahead, torch.sigmoid(-gap), 0)
                lambdas[:, rows] -= pull.sum(2)
                lambdas += pull.sum(1)
            # The gradient falls out of the same pass, so the pairs are visited only once.
            ctx.save_for_backward(lambdas / s.shape[1])
            return loss.to(scores.dtype)

        @staticmethod
        def backward(ctx, grad):
            (lambdas,) = ctx.saved_tensors
            return (lambdas * grad.float()[:, None]).to(grad.dtype), None

    def like(scores, grades):
        ahead = grades[:, :, None] > grades[:, None, :]
        pairs = -F.logsigmoid(scores[:, :, None] - scores[:, None, :])
        return torch.where(ahead, pairs, 0).sum(2).mean(1)

    usual = [{"b": 4, "l": 20}, {"b": 2, "l": 100}]
    return Op(RankNet.apply, like, "(b,l),constant(b,l)", usual)


@faulty
def listwise_loss_assumes_unit_gains():
    """The backward is softmax minus gains, which holds only if each list's gains sum to one."""

    class ListNet(Function):
        @staticmethod
        def forward(ctx, scores, gains):
            s = _load(scores)
            s -= s.amax(1, keepdim=True)
            log_total = s.exp().sum(1, keepdim=True).log()
            ctx.save_for_backward(scores, gains)
            return (gains.float() * (log_total - s)).sum(1).to(scores.dtype)

        @staticmethod
        def backward(ctx, grad):
            scores, gains = ctx.saved_tensors
            ds = torch.empty(scores.shape, dtype=scores.dtype)
            for rows in _tiles(len(scores), 32):
                p = scores[rows].float().softmax(1)
                ds[rows] = (p - gains[rows].float()) * grad[rows, None].float()
            return ds, None

    def like(scores, gains):
        return -(gains * scores.log_softmax(1)).sum(1)

    usual = [{"b": 8, "l": 16}, {"b": 40, "l": 50}]
    return Op(ListNet.apply, like, "(b,l),constant+positive(b,l)", usual)


def _masked_row_sums(x, mask):
    total = _accumulator(len(x))
    for cols in _tiles(x.shape[1], 128):
        total += torch.where(mask[:, cols], x[:, cols].float(), 0).sum(1)
    return total


@correct
def smoothed_preference_loss():
    beta, smoothing = 0.125, 0.1

    class Preference(Function):
        @staticmethod
        def forward(ctx, chosen, rejected, reference, keep_c, keep_r):
            gap = _masked_row_sums(chosen, keep_c) - _masked_row_sums(rejected, keep_r)
            z = beta * (gap - reference.float())
            ctx.save_for_backward(z, keep_c, keep_r)
            linear = torch.where(z > 0, smoothing * z, (smoothing - 1) * z)
            return (linear + (-z.abs()).exp().log1p()).to(chosen.dtype)

        @staticmethod
        def backward(ctx, grad):
            z, keep_c, keep_r = ctx.saved_tensors
            dz = (grad.float() * beta * (smoothing - torch.sigmoid(-z))).to(grad.dtype)[:, None]
            dc = torch.where(keep_c, dz, 0) if ctx.needs_input_grad[0] else None
            dr = torch.where(keep_r, -dz, 0) if ctx.needs_input_grad[1] else None
            return dc, dr, None, None, None

    def like(chosen, rejected, reference, keep_c, keep_r):
        z = beta * ((chosen * keep_c).sum(1) - (rejected * keep_r).sum(1) - reference)
        return -(1 - smoothing) * F.logsigmoid(z) - smoothing * F.logsigmoid(-z)

    usual = [{"b": 4, "t": 64, "u": 64}, {"b": 3, "t": 150, "u": 47}]
    return Op(Preference.apply, like, "(b,t),(b,u),constant(b),mask(b,t),mask(b,u)", usual)


@faulty
def length_normalised_preference_shares_length():
    """The backward divides the rejected answer's gradient by the chosen answer's length."""

    class Preference(Function):
        @staticmethod
        def forward(ctx, chosen, rejected, keep_c, keep_r):
            len_c, len_r = keep_c.sum(1).clamp(min=1), keep_r.sum(1).clamp(min=1)
            mean_c = _masked_row_sums(chosen, keep_c) / len_c
            mean_r = _masked_row_sums(rejected, keep_r) / len_r
            z = 2 * (mean_c - mean_r) - 0.5
            ctx.save_for_backward(z, keep_c, keep_r, len_c)
            return -F.logsigmoid(z).to(chosen.dtype)

        @staticmethod
        def backward(ctx, grad):
            z, keep_c, keep_r, length = ctx.saved_tensors
            per_token = (2 * grad.float() * torch.sigmoid(-z) / length).to(grad.dtype)[:, None]
            return -per_token * keep_c, per_token * keep_r, None, None

    def like(chosen, rejected, keep_c, keep_r):
        mean_c = (chosen * keep_c).sum(1) / keep_c.sum(1).clamp(min=1)
        mean_r = (rejected * keep_r).sum(1) / keep_r.sum(1).clamp(min=1)
        return -F.logsigmoid(2 * (mean_c - mean_r) - 0.5)

    usual = [{"b": 4, "t": 128}, {"b": 2, "t": 300}]
    return Op(Preference.apply, like, "(b,t),(b,t),mask(b,t),mask(b,t)", usual)


# Cosine and late-interaction scores


@correct
def cosine_score_matrix():
    eps = 1e-4

    def unit(x):
        # Scaling by the largest entry keeps the squares in range.
        x = _load(x)
        peak = x.abs().amax(1, keepdim=True).clamp(min=1)
        x /= peak
        inverse = (x.square().sum(1, keepdim=True) + eps / peak / peak).rsqrt()
        return x * inverse, inverse / peak

    def through_norm(du, u, inverse):
        return (du - u * (du * u).sum(1, keepdim=True)) * inverse

    class Cosine(Function):
        @staticmethod
        def forward(ctx, q, k):
            (u, _), (v, _) = unit(q), unit(k)
            out = torch.empty(len(q), len(k), dtype=q.dtype)
            for cols in _tiles(len(k), 128):
                out[:, cols] = u @ v[cols].T
            ctx.save_for_backward(q, k)
            return out

        @staticmethod
        def backward(ctx, grad):
            (u, inverse_q), (v, inverse_k) = map(unit, ctx.saved_tensors)
            g, dq, dk = _load(grad), None, None
            if ctx.needs_input_grad[0]:
                dq = through_norm(g @ v, u, inverse_q).to(grad.dtype)
            if ctx.needs_input_grad[1]:
                dk = through_norm(g.T @ u, v, inverse_k).to(grad.dtype)
            return dq, dk

    def like(q, k):
        u = q / (q.square().sum(1, keepdim=True) + eps).sqrt()
        v = k / (k.square().sum(1, keepdim=True) + eps).sqrt()
        return u @ v.T

    usual = [{"n": 16, "m": 128, "d": 64}, {"n": 5, "m": 200, "d": 33}]
    return Op(Cosine.apply, like, "(n,d),(m,d)", usual)


@faulty
def paired_cosine_differentiates_clamped_norm():
    """The backward subtracts the radial part even where the norm was clamped to its floor."""
    floor = 1e-2

    def unit(x):
        x = _load(x)
        norm = x.square().sum(-1, keepdim=True).sqrt().clamp(min=floor)
        return x / norm, norm

    class Cosine(Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return (unit(a)[0] * unit(b)[0]).sum(-1).to(a.dtype)

        @staticmethod
        def backward(ctx, grad):
            (u, norm_a), (v, norm_b) = map(unit, ctx.saved_tensors)
            cosine, g = (u * v).sum(-1, keepdim=True), grad.float()[..., None]
            da, db = g * (v - cosine * u) / norm_a, g * (u - cosine * v) / norm_b
            return da.to(grad.dtype), db.to(grad.dtype)

    def like(a, b):
        return (F.normalize(a, dim=-1, eps=floor) * F.normalize(b, dim=-1, eps=floor)).sum(-1)

    return Op(Cosine.apply, like, "(n,d),(n,d)", [{"n": 32, "d": 128}, {"n": 7, "d": 50}])


def _late_interaction_grads(q, doc, winner, g):
    """`winner` and `g` hold one entry per query token; a negative winner matched nothing."""
    g = torch.where(winner >= 0, g, 0)[..., None]
    index = winner.clamp(min=0)[..., None].expand(q.shape)
    dq = g * doc.gather(1, index).float()
    ddoc = _accumulator(*doc.shape).scatter_add_(1, index, g * q.float())
    return dq.to(q.dtype), ddoc.to(doc.dtype)


@correct
def masked_late_interaction():
    class MaxSim(Function):
        @staticmethod
        def forward(ctx, q, doc, keep):
            q32 = _load(q)
            best = torch.full(q.shape[:2], -torch.inf, dtype=torch.float32)
            winner = torch.full(q.shape[:2], -1)
            for cols in _tiles(doc.shape[1], 64):
                # Not a matmul, whose rounding varies with the tile and would part equal tokens.
                scores = (q32[:, :, None] * _load(doc[:, cols])[:, None]).sum(3)
                value, place = scores.masked_fill(~keep[:, None, cols], -torch.inf).max(2)
                # Strictly greater, so the first of equal tokens wins as in torch.max.
                winner = torch.where(value > best, place + cols.start, winner)
                best = torch.maximum(best, value)
            ctx.save_for_backward(q, doc, winner)
            return torch.where(keep.any(1), best.sum(1), 0).to(q.dtype)

        @staticmethod
        def backward(ctx, grad):
            return *_late_interaction_grads(*ctx.saved_tensors, grad.float()[:, None]), None

    def like(q, doc, keep):
        scores = (q[:, :, None] * doc[:, None]).sum(3).masked_fill(~keep[:, None], -torch.inf)
        return torch.where(keep.any(1), scores.max(2).values.sum(1), 0)

    usual = [{"b": 2, "l": 8, "s": 64, "d": 32}, {"b": 3, "l": 5, "s": 90, "d": 16}]
    return Op(MaxSim.apply, like, "(b,l,d),(b,s,d),mask(b,s)", usual)


@faulty
def late_interaction_padding_can_win():
    """The last tile is padded with zero tokens, which win where every real score is negative."""

    class MaxSim(Function):
        @staticmethod
        def forward(ctx, q, doc):
            padded = F.pad(_load(doc), (0, 0, 0, -doc.shape[1] % 32))
            best = torch.full(q.shape[:2], -torch.inf, dtype=torch.float32)
            winner = torch.zeros(q.shape[:2], dtype=torch.int64)
            for cols in _tiles(padded.shape[1], 32):
                value, place = (q.float() @ padded[:, cols].mT).max(2)
                winner = torch.where(value > best, place + cols.start, winner)
                best = torch.maximum(best, value)
            ctx.save_for_backward(q, doc, winner.masked_fill(winner >= doc.shape[1], -1))
            return best.sum(1).to(q.dtype)

        @staticmethod
        def backward(ctx, grad):
            return _late_interaction_grads(*ctx.saved_tensors, grad.float()[:, None])

    def like(q, doc):
        return (q @ doc.mT).max(2).values.sum(1)

    usual = [{"b": 2, "l": 8, "s": 64, "d": 32}, {"b": 4, "l": 16, "s": 50, "d": 64}]
    return Op(MaxSim.apply, like, "(b,l,d),(b,s,d)", usual)


# Pairwise distances


@correct
def squared_distances_from_differences():
    # Differences, because expanding the square cancels for close points far from the origin.
    class SquaredDistances(Function):
        @staticmethod
        def forward(ctx, x, y):
            x32, y32 = _load(x), _load(y)
            out = torch.empty(len(x), len(y), dtype=x.dtype)
            for rows in _tiles(len(x), 32):
                out[rows] = (x32[rows, None] - y32).square().sum(2)
            ctx.save_for_backward(x, y)
            return out

        @staticmethod
        def backward(ctx, grad):
            x, y = map(_load, ctx.saved_tensors)
            dx, dy = torch.empty(x.shape, dtype=grad.dtype), torch.zeros_like(y)
            for rows in _tiles(len(x), 32):
                pull = 2 * (grad[rows, :, None].float() * (x[rows, None] - y))
                dx[rows] = pull.sum(1)
                dy -= pull.sum(0)
            return dx, dy.to(grad.dtype)

    def like(x, y):
        return (x[:, None] - y).square().sum(2)

    usual = [{"n": 32, "m": 64, "d": 16}, {"n": 45, "m": 19, "d": 7}]
    return Op(SquaredDistances.apply, like, "(n,d),(m,d)", usual)


@correct
def manhattan_distances_by_feature_tiles():
    class Manhattan(Function):
        @staticmethod
        def forward(ctx, x, y):
            out = _accumulator(len(x), len(y))
            for dims in _tiles(x.shape[1], 32):
                out += (x[:, None, dims].float() - y[:, dims].float()).abs().sum(2)
            ctx.save_for_backward(x, y)
            return out.to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            dx, dy, g = torch.empty_like(x), torch.empty_like(y), _load(grad)[..., None]
            for dims in _tiles(x.shape[1], 32):
                a, b = x[:, None, dims], y[:, dims]
                signed = torch.where(a > b, g, torch.where(a < b, -g, 0))
                dx[:, dims] = signed.sum(1)
                dy[:, dims] = -signed.sum(0)
            return dx, dy

    def like(x, y):
        return (x[:, None] - y).abs().sum(2)

    usual = [{"n": 16, "m": 16, "d": 64}, {"n": 9, "m": 30, "d": 40}]
    return Op(Manhattan.apply, like, "(n,d),(m,d)", usual)


@faulty
def euclidean_distances_divide_by_zero():
    """The backward divides by the distance unguarded, so two equal points give NaN."""

    class Euclidean(Function):
        @staticmethod
        def forward(ctx, x, y):
            x32, y32 = _load(x), _load(y)
            distance = torch.empty(len(x), len(y), dtype=torch.float32)
            for rows in _tiles(len(x), 32):
                distance[rows] = (x32[rows, None] - y32).square().sum(2).sqrt()
            ctx.save_for_backward(x, y, distance)
            return distance.to(x.dtype, copy=True)

        @staticmethod
        def backward(ctx, grad):
            x, y, distance = map(_load, ctx.saved_tensors)
            dx, dy = torch.empty_like(x), torch.zeros_like(y)
            for rows in _tiles(len(x), 32):
                direction = (x[rows, None] - y) / distance[rows, :, None]
                pull = direction * grad[rows, :, None].float()
                dx[rows] = pull.sum(1)
                dy -= pull.sum(0)
            return dx.to(grad.dtype), dy.to(grad.dtype)

    def like(x, y):
        return torch.linalg.vector_norm(x[:, None] - y, dim=2)

    usual = [{"n": 32, "m": 32, "d": 16}, {"n": 50, "m": 21, "d": 8}]
    return Op(Euclidean.apply, like, "(n,d),(m,d)", usual)


# Embedding lookups


@correct
def weighted_embedding_bag():
    class Bag(Function):
        @staticmethod
        def forward(ctx, table, ids, weights):
            out = _accumulator(len(ids), table.shape[1])
            for slots in _tiles(ids.shape[1], 32):
                out += (table[ids[:, slots]].float() * weights[:, slots, None].float()).sum(1)
            ctx.save_for_backward(table, ids, weights)
            return out.to(table.dtype)

        @staticmethod
        def backward(ctx, grad):
            table, ids, weights = ctx.saved_tensors
            g = _load(grad)[:, None]
            dtable, dweights = _accumulator(*table.shape), torch.empty_like(weights)
            for slots in _tiles(ids.shape[1], 32):
                update = g * weights[:, slots, None].float()
                dtable.index_add_(0, ids[:, slots].flatten(), update.flatten(0, 1))
                dweights[:, slots] = (g * table[ids[:, slots]].float()).sum(2)
            return dtable.to(table.dtype), None, dweights

    def like(table, ids, weights):
        return (table[ids] * weights[..., None]).sum(1)

    usual = [{"v": 100, "d": 32, "n": 16, "k": 8}, {"v": 11, "d": 20, "n": 5, "k": 40}]
    return Op(Bag.apply, like, "(v,d),index[v](n,k),(n,k)", usual)


@faulty
def embedding_gradient_assumes_unit_column_stride():
    """The backward takes the upstream gradient's row stride but assumes its columns adjoin."""

    class Lookup(Function):
        @staticmethod
        def forward(ctx, table, ids):
            ctx.save_for_backward(ids)
            ctx.shape = table.shape
            return table.index_select(0, ids)

        @staticmethod
        def backward(ctx, grad):
            (ids,) = ctx.saved_tensors
            size = grad.untyped_storage().nbytes() // grad.element_size()
            memory = grad.as_strided((size,), (1,), 0)
            dtable = _accumulator(*ctx.shape)
            for rows in _tiles(len(ids), 128):
                start = grad.storage_offset() + torch.arange(rows.start, rows.stop) * grad.stride(0)
                # Wrapping stands in for reading past the allocation.
                block = memory[(start[:, None] + torch.arange(ctx.shape[1])) % size]
                dtable.index_add_(0, ids[rows], block.float())
            return dtable.to(grad.dtype), None

    usual = [{"v": 64, "d": 32, "n": 128}, {"v": 500, "d": 48, "n": 37}]
    return Op(Lookup.apply, lambda table, ids: table[ids], "(v,d),index[v](n)", usual)


@faulty_in_half
def embedding_gradient_added_in_table_dtype():
    """Each occurrence of an id is added in the table's dtype, so frequent ids lose updates."""

    class Lookup(Function):
        @staticmethod
        def forward(ctx, table, ids):
            ctx.save_for_backward(ids)
            ctx.shape = table.shape
            return table[ids]

        @staticmethod
        def backward(ctx, grad):
            (ids,) = ctx.saved_tensors
            dtable = grad.new_zeros(ctx.shape)
            # This rounds after every addition, as an atomic add does.
            return dtable.index_put_((ids,), grad, accumulate=True), None

    usual = [{"v": 1000, "d": 32, "n": 64}, {"v": 100, "d": 16, "n": 200}]
    return Op(Lookup.apply, lambda table, ids: table[ids], "(v,d),index[v](n)", usual)


# Feature crosses


@correct
def factorisation_machine_by_prefix_sums():
    # Prefix sums, because the square of the sum less the squares cancels when one field leads.
    def before(x):
        return F.pad(x.cumsum(1), (0, 0, 1, 0))[:, :-1]

    class Pooling(Function):
        @staticmethod
        def forward(ctx, fields):
            out = torch.empty(len(fields), fields.shape[2], dtype=fields.dtype)
            for rows in _tiles(len(fields), 64):
                x = _load(fields[rows])
                out[rows] = (x * before(x)).sum(1)
            ctx.save_for_backward(fields)
            return out

        @staticmethod
        def backward(ctx, grad):
            x = _load(ctx.saved_tensors[0])
            others = before(x) + before(x.flip(1)).flip(1)
            return (others * grad.float()[:, None]).to(grad.dtype)

    def like(fields):
        earlier = torch.ones(fields.shape[1], fields.shape[1], dtype=fields.dtype).tril(-1)
        return (fields * (earlier @ fields)).sum(1)

    usual = [{"b": 64, "f": 10, "d": 16}, {"b": 9, "f": 39, "d": 10}]
    return Op(Pooling.apply, like, "(b,f,d)", usual)


@correct
def rank_one_cross_layer():
    class Cross(Function):
        @staticmethod
        def forward(ctx, base, x, weight, bias):
            x32 = _load(x)
            gate = (x32 * weight.float()).sum(-1, keepdim=True)
            ctx.save_for_backward(base, x, weight, gate)
            return (base.float() * gate + bias.float() + x32).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            g, base, x, weight, gate = map(_load, (grad, *ctx.saved_tensors))
            dgate = (g * base).sum(1, keepdim=True)
            blocks = _tiles(len(g), 64)
            partial = torch.empty(len(blocks), 2, len(weight), dtype=torch.float32)
            for block, rows in enumerate(blocks):
                partial[block, 0] = (dgate[rows] * x[rows]).sum(0)
                partial[block, 1] = g[rows].sum(0)
            grads = g * gate, g + dgate * weight, partial[:, 0].sum(0), partial[:, 1].sum(0)
            return tuple(each.to(grad.dtype) for each in grads)

    def like(base, x, weight, bias):
        return base * (x @ weight)[..., None] + bias + x

    usual = [{"n": 64, "d": 32}, {"n": 100, "d": 45}]
    return Op(Cross.apply, like, "(n,d),(n,d),(d),(d)", usual)


@faulty
def full_cross_layer_reuses_upstream_buffer():
    """The backward writes the input's gradient over a contiguous upstream gradient."""

    class Cross(Function):
        @staticmethod
        def forward(ctx, base, x, weight):
            ctx.save_for_backward(base, x, weight)
            x32 = _load(x)
            return torch.addcmul(x32, base.float(), x32 @ weight.float().T).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            base, x, weight = map(_load, ctx.saved_tensors)
            grad = grad.contiguous()
            dbase, dweight = torch.empty_like(grad), torch.zeros_like(weight)
            for rows in _tiles(len(x), 64):
                g = _load(grad[rows])
                dbase[rows] = g * (x[rows] @ weight.T)
                dweight += (g * base[rows]).T @ x[rows]
                grad[rows] = g + (g * base[rows]) @ weight
            return dbase, grad, dweight.to(grad.dtype)

    def like(base, x, weight):
        return base * (x @ weight.T) + x

    usual = [{"n": 64, "d": 32}, {"n": 30, "d": 20}]
    return Op(Cross.apply, like, "(n,d),(n,d),(d,d)", usual)


@faulty
def dot_interaction_halves_the_diagonal():
    """The backward mirrors the triangle without doubling the diagonal of self-products."""

    class Interaction(Function):
        @staticmethod
        def forward(ctx, fields):
            i, j = torch.tril_indices(fields.shape[1], fields.shape[1])
            out = torch.empty(len(fields), len(i), dtype=fields.dtype)
            for rows in _tiles(len(fields), 32):
                x = _load(fields[rows])
                out[rows] = (x @ x.mT)[:, i, j]
            ctx.save_for_backward(fields, i, j)
            return out

        @staticmethod
        def backward(ctx, grad):
            fields, i, j = ctx.saved_tensors
            square = _accumulator(len(fields), fields.shape[1], fields.shape[1])
            square[:, i, j] = grad.float()
            square[:, j, i] = grad.float()
            return (square @ fields.float()).to(fields.dtype)

    def like(fields):
        i, j = torch.tril_indices(fields.shape[1], fields.shape[1])
        return (fields @ fields.mT)[:, i, j]

    usual = [{"b": 32, "f": 27, "d": 16}, {"b": 5, "f": 8, "d": 64}]
    return Op(Interaction.apply, like, "(b,f,d)", usual)
