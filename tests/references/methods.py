"""Records what USB's methods make of given network outputs, as tests/testdata/usb.npz.

Run it from the root of a clone, in the benchmarks' peer environment:
python -m tests.references.methods

Each method's own `train_step` runs, on a network that returns its input. Where USB has
a slip, it is mended here and marked SLIP.
"""

import contextlib
import sys
import types
from unittest import mock

import numpy as np
import torch

from benchmarks import usb

STEPS, LABELED, UNLABELED, CLASSES, IMAGES, WIDTH = 36, 4, 8, 4, 16, 3
# The schedule of a run of 160 steps, as this package scales it.
NUM_STEPS, WARMUP, DECAY = 160, 10, 0.9
LABELS = np.array([0, 1, 2, 3, 0, 1, 2, 3])
ARGUMENTS = {"T": 0.5, "p_cutoff": 0.95, "hard_label": True, "ema_p": DECAY}
ARGUMENTS |= {"thresh_warmup": True, "tsa_schedule": "none", "ulb_dest_len": IMAGES}
ARGUMENTS |= {"num_wu_iter": 0, "num_wu_eval_iter": 1, "rho_min": 0.05, "gamma": 1.27}
ARGUMENTS |= {"C": 1.0001, "use_quantile": False, "clip_thresh": False, "n_sigma": 2}
ARGUMENTS |= {"ent_loss_ratio": 0.001, "dist_align": True, "dist_uniform": True}
ARGUMENTS |= {"per_class": False, "rot_loss_ratio": 0.5, "kl_loss_ratio": 0.5}
ARGUMENTS |= {"unsup_warm_up": WARMUP / NUM_STEPS, "mixup_alpha": 0.75, "da_len": 32}
ARGUMENTS |= {"mixup_manifold": False, "contrast_p_cutoff": 0.8, "queue_batch": 5}
ARGUMENTS |= {"smoothing_alpha": 0.9, "contrast_loss_ratio": 1, "proj_size": WIDTH}
ARGUMENTS |= {"batch_size": LABELED, "uratio": 2, "num_classes": CLASSES}
ARGUMENTS |= {"dataset": "cifar10", "lb_dest_len": len(LABELS), "in_loss_ratio": 1}
CHANGES = {
    "uda": {"T": 0.4, "p_cutoff": 0.8},
    "comatch": {"T": 0.2},
    "simmatch": {"T": 0.1},
}
# Our name for each part of a state, and where USB keeps it.
STATES = {
    "flexmatch": {"table": "MaskingHook.selected_label"},
    "freematch": {
        "confidence": "MaskingHook.time_p",
        "marginal": "MaskingHook.p_model",
        "histogram": "MaskingHook.label_hist",
    },
    "softmatch": {
        "alignment": "DistAlignHook.p_model",
        "rule/mean": "MaskingHook.prob_max_mu_t",
        "rule/variance": "MaskingHook.prob_max_var_t",
    },
    "adamatch": {
        "alignment/average": "DistAlignHook.p_model",
        "alignment/target": "DistAlignHook.p_target",
    },
    "remixmatch": {"alignment": "DistAlignHook.p_model"},
    "comatch": {
        "alignment": "DistAlignHook.p_model",
        "rule/embeddings": ".queue_feats",
        "rule/labels": ".queue_probs",
    },
    "simmatch": {
        "alignment": "DistAlignHook.p_model",
        "rule/embeddings": ".mem_bank",
        "rule/labels": ".labels_bank",
    },
}


def make_inputs():
    """Each "image" is 3 x 3 values: its logits, then its embedding, then two more."""
    generator = np.random.default_rng(0)

    def images(labels, noise):
        values = generator.normal(0, noise, (*labels.shape, 9))
        values[..., :CLASSES] += 4 * np.eye(CLASSES)[labels]
        return values.reshape(*labels.shape, 3, 3, 1).astype(np.float32)

    def distinct(size, count):  # USB leaves the order of repeated writes open.
        return np.stack([generator.permutation(size)[:count] for _ in range(STEPS)])

    slots, hidden = (
        distinct(len(LABELS), LABELED),
        generator.integers(0, CLASSES, (STEPS, UNLABELED)),
    )
    rows = LABELED + 3 * UNLABELED
    return {
        "slots": slots,
        "labels": LABELS[slots],
        "indices": distinct(IMAGES, UNLABELED),
        "labeled": images(LABELS[slots], 1.5),
        "weak": images(hidden, 1.2),
        "strong": images(hidden, 2),
        "second_strong": images(hidden, 2),
        "share": generator.uniform(0.5, 1, STEPS).astype(np.float32),
        "partners": distinct(rows, rows),
        "turns": generator.integers(0, 4, (STEPS, UNLABELED)),
    }


def network(images, use_rot=False):
    values = images.flatten(1)
    embedding = torch.nn.functional.normalize(values[:, CLASSES : CLASSES + WIDTH])
    return {
        "logits": values[:, :CLASSES],
        "feat": embedding,
        "logits_rot": values[:, -4:],
    }


def create(semilearn, name):
    """Builds a method without its data, its network or its optimizer."""

    def start(self, args, *_):
        self.__dict__ |= {"args": args, "num_classes": CLASSES, "lambda_u": 1, "gpu": 0}
        self.__dict__ |= {"use_cat": True, "distributed": False, "model": network}
        self.__dict__ |= {
            "amp_cm": contextlib.nullcontext,
            "hooks_dict": {},
            "_hooks": [],
        }
        self.__dict__ |= {"ema": mock.Mock(), "bn_controller": mock.Mock()}
        self.num_train_iter, self.num_iter_per_epoch = (
            NUM_STEPS,
            0.1,
        )  # Dash: a fall each step.
        self.dataset_dict = {"train_lb": types.SimpleNamespace(targets=LABELS)}
        self.ce_loss = semilearn.core.criterions.CELoss()
        self.consistency_loss = semilearn.core.criterions.ConsistencyLoss()
        self.set_hooks()

    base = semilearn.core.AlgorithmBase
    with mock.patch.multiple(base, __init__=start, set_hooks=mock.DEFAULT):
        arguments = types.SimpleNamespace(**ARGUMENTS | CHANGES.get(name, {}))
        return semilearn.algorithms.name2alg[name](arguments, None)


def record(semilearn, name, inputs):
    method, recorded, history = create(semilearn, name), {}, []
    hooks, original = method.hooks_dict, method.consistency_loss

    def consistency_loss(logits, targets, kind="ce", mask=None):
        if name == "uda":  # SLIP: it never applies its temperature.
            targets = torch.softmax(targets.log() / method.T, -1)
        soft = targets if targets.ndim == 2 else torch.eye(CLASSES)[targets]
        history[-1] |= {
            "targets": soft,
            "weights": torch.ones(len(soft)) if mask is None else mask,
        }
        return original(logits, targets, kind, mask)

    method.consistency_loss = consistency_loss
    if name == "remixmatch":
        method.lambda_u, hooks["DistAlignHook"].m = 1.5, DECAY
    if name == "simmatch":
        recorded["first_bank"] = method.mem_bank.T.clone()
    for step in range(STEPS):
        x = {key: torch.tensor(values[step]) for key, values in inputs.items()}
        method.it, method.epoch = step, int(step >= WARMUP)
        if name == "dash" and step < WARMUP:
            # SLIP: it measures the first limit on test images, and not on labeled ones.
            loss = method.ce_loss(network(x["labeled"])["logits"], x["labels"], "mean")
            method.rho_init = (
                0 if step < WARMUP - 2 else method.rho_init + float(loss) / 2
            )
            history.append(
                {
                    "loss": loss,
                    "weights": torch.zeros(UNLABELED),
                    "targets": torch.zeros(UNLABELED, CLASSES),
                    "gradient": torch.zeros(UNLABELED, 3, 3, 1),
                }
            )
            continue
        history.append({})
        strong = x["strong"].requires_grad_()
        arguments = {"x_lb": x["labeled"], "y_lb": x["labels"], "idx_lb": x["slots"]}
        arguments |= {"x_ulb_w": x["weak"], "idx_ulb": x["indices"], "x_ulb_s": strong}
        arguments |= {
            "x_ulb_s_0": strong,
            "x_ulb_s_1": x["second_strong"],
            "rot_v": x["turns"],
        }
        arguments["x_ulb_s_0_rot"] = torch.stack(
            [image.rot90(int(n)) for image, n in zip(strong, x["turns"], strict=True)]
        )
        taken = method.train_step.__code__.co_varnames[
            : method.train_step.__code__.co_argcount
        ]
        normalize = torch.nn.functional.normalize
        with (
            mock.patch("numpy.random.beta", return_value=float(x["share"])),
            mock.patch("torch.randperm", return_value=x["partners"]),
            # SLIP: it scales the bank's new entries along the batch, and not each one.
            mock.patch.object(
                sys.modules["semilearn.algorithms.simmatch.simmatch"],
                "F",
                types.SimpleNamespace(
                    softmax=torch.softmax, normalize=lambda x, f=normalize: f(x, dim=0)
                ),
            ),
        ):
            output, _ = method.train_step(
                **{k: v for k, v in arguments.items() if k in taken}
            )
        history[-1] |= {
            "loss": output["loss"],
            "gradient": torch.autograd.grad(output["loss"], strong)[0],
        }
    for key in history[0]:
        recorded[key] = torch.stack([step[key].detach().float() for step in history])
    for ours, theirs in STATES.get(name, {}).items():
        owner, attribute = theirs.split(".")
        value = getattr(hooks[owner] if owner else method, attribute)
        recorded[f"state/{ours}"] = value.T if attribute == "mem_bank" else value
    return {f"{name}/{key}": x.numpy() for key, x in recorded.items()}


if __name__ == "__main__":
    semilearn, arrays = usb.import_usb(), make_inputs()
    torch.manual_seed(0)
    inputs = dict(arrays)
    with mock.patch("torch.Tensor.cuda", lambda self, *_: self):
        for name in ("fixmatch", "uda", "dash", *STATES):
            arrays |= record(semilearn, name, inputs)
    np.savez_compressed("tests/testdata/usb.npz", **arrays)
