"""Records the authors' own training loops on a toy, as tests/testdata/authors.npz.

Run it from the root of a clone, in the benchmarks' peer environment:
python -m tests.references.authors FOLDER

FOLDER has these from GitHub: nayeemrizve/ups 3ba73f3, Jianf-Wang/NP-Match beee76c,
islam-nassar/semco 5b46c2b, LiheYoung/ShrinkMatch c4339b8, hhrd9/regmixmatch ece096a and
LeapLabTHU/SimPro aa2425d. ABC is USB's. They run in float64, with the toy's random
choices, and with an optimizer that only watches.
"""

import ast
import collections
import contextlib
import copy
import functools
import importlib.util
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from sklearn.cluster import DBSCAN
from torch import nn

from tests.methods import toy

anything = mock.MagicMock
VIEWS = ("labeled", "labeled_strong", "weak", "strong", "second_strong")


def read(*paths, **names):
    """Returns the files' functions and classes, with mocks for all that they import."""
    scope = {"torch": torch, "nn": nn, "F": nn.functional, "np": np, "time": time}
    scope |= {"contextlib": contextlib, "copy": copy, "Counter": collections.Counter}
    scope |= {"tqdm": lambda x, **_: x, "DBSCAN": DBSCAN, "print": mock.Mock()}
    scope["interpolate"] = nn.functional.interpolate
    scope |= names
    for path in paths:
        tree = ast.parse(Path(path).read_text())
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    scope.setdefault(alias.asname or alias.name, mock.MagicMock())
        tree.body = [
            x for x in tree.body if isinstance(x, ast.FunctionDef | ast.ClassDef)
        ]
        exec(compile(tree, path, "exec"), scope)
    scope |= names  # Some stand for what the files define.
    return scope


class Backbone(nn.Linear):
    out_dim = toy.FEATURES

    def __init__(self):
        super().__init__(toy.SIDE**2, toy.FEATURES)

    def forward(self, images):
        return super().forward(4 * (images.flatten(1) / 255 - 0.5)).tanh()


class Watcher:
    """Stands for the optimizer and the loader, and keeps what each step found."""

    def __init__(self, **layers):
        self.param_groups, self.found = [{"lr": 0}], collections.defaultdict(list)
        self.parameters = {}
        for path, layer in layers.items():
            kind = "kernel" if layer.weight.ndim == 2 else "scale"
            self.parameters[f"{path}/{kind}"] = layer.weight
            self.parameters[f"{path}/bias"] = layer.bias
        for path, x in self.parameters.items():
            x.data = torch.tensor(toy.weights(path, x.shape[::-1]).T.copy())

    def batches(self):
        for step in range(toy.STEPS):
            self.batch = {k: torch.tensor(x) for k, x in toy.batch(step).items()}
            self.batch |= {k: self.batch[k].permute(0, 3, 1, 2).double() for k in VIEWS}
            yield self.batch

    def loader(self, choose):
        """Returns a loader of what `choose` takes from each batch."""
        loader = mock.MagicMock()
        loader.__iter__.side_effect = lambda: map(choose, self.batches())
        return loader

    def zero_grad(self):
        for x in self.parameters.values():
            x.grad = None

    def step(self):
        self.locals = dict(sys._getframe(1).f_locals)
        loss = self.locals.get("total_loss", self.locals.get("loss"))
        self.found["loss"].append(loss.item())
        for path, x in self.parameters.items():
            self.found[f"gradient/{path}"].append(toy.sketch(path, x.grad.numpy().T))
        self.zero_grad()


def classifier():
    backbone, head = Backbone(), nn.Linear(toy.FEATURES, toy.CLASSES)
    return nn.Sequential(backbone, head), Watcher(backbone=backbone, head=head)


def ups(root):
    """A round of selection, and then a step, on each batch."""
    code = read(
        *(root / f"ups/utils/{x}.py" for x in ("pseudo_labeling_util", "train_util"))
    )
    code["accuracy"] = lambda *_, **__: torch.zeros(2)
    model, watcher = classifier()
    options = {"tau_p": 0.7, "kappa_p": 0.05, "tau_n": 0.05, "kappa_n": 0.005}
    args = anything(
        num_classes=toy.CLASSES, temp_nl=2, class_blnc=0, device="cpu", **options
    )
    args.no_uncertainty = False
    for x in watcher.batches():
        with torch.no_grad():
            dropout = anything(
                side_effect=model[1](model[0](x["weak"]) * x["kept"] / 0.7)
            )
        rows = torch.arange(toy.UNLABELED)
        chosen = code["pseudo_labeling"](
            args, [(x["weak"], 0 * rows, rows, 0)], dropout, 1
        )[-1]
        images = torch.cat([x["labeled"], x["strong"][chosen["pseudo_idx"]]])
        labels = torch.cat([x["labels"], torch.tensor(chosen["pseudo_target"])])
        positive = images, labels, 0, torch.ones(len(labels), toy.CLASSES)
        masks = torch.tensor(chosen["nl_mask"])
        negative = x["strong"][chosen["nl_idx"]], masks[:, 0], 0, masks
        code["train_regular"](
            args, [positive], [negative], model, watcher, anything(), 0, 1
        )
    return watcher.found


def npmatch(root):
    folder = root / "NP-Match"
    files = (
        folder / f"models/npmatch/{x}.py"
        for x in ("np_head", "npmatch_utils", "npmatch")
    )
    code = read(folder / "train_utils.py", *files, EMA=anything())
    backbone = Backbone()
    head = code["NP_HEAD"](toy.FEATURES, toy.CODE_WIDTH, toy.CLASSES, toy.QUEUE_LENGTH)
    parts = {
        "context_encoder": head.deterministic_path,
        "latent_encoder": head.latent_path,
    }
    parts |= {
        "mean": head.mean_net,
        "deviation": head.log_var_net,
        "decoder": head.fc_decoder,
    }
    layers = {
        f"head/{k}/Dense_{i}": x.MLP[2 * i] for k, x in parts.items() for i in (0, 1)
    }
    watcher = Watcher(
        backbone=backbone, **layers, **{"head/classifier": head.classifier}
    )
    first = torch.tensor(np.random.RandomState(0).randn(12, toy.CODE_WIDTH))
    noise = []

    def unlabeled(x):
        noise[:] = x["noise"].flatten(0, 1)
        return x["indices"], x["weak"], x["strong"]

    method = anything(model=backbone, np_head_model=head, optimizer=watcher, it=1)
    method.configure_mock(
        ulb_dset=range(toy.IMAGES), sample_T=10, lambda_u=1, num_eval_iter=99
    )
    method.p_fn, method.uncertainty_fn = lambda _: 0.5, lambda _: 1.0
    method.deterministic_memory, method.latent_memory = first[-2:, None]
    method.loader_dict = {
        "train_lb": watcher.loader(lambda x: (0, x["labeled"], x["labels"])),
        "train_ulb": watcher.loader(unlabeled),
    }
    args = anything(
        dataset="imagenet",
        num_classes=toy.CLASSES,
        num_train_iter=99,
        amp=False,
        clip=3,
    )
    with mock.patch("torch.randn_like", lambda _: noise.pop(0)):
        code["NPMatch"].train(method, args)
        noise[:] = first[:10]
        memories = method.deterministic_memory, method.latent_memory
        logits = head(backbone(watcher.batch["weak"]), *memories, phase_train=False)
    return watcher.found | {
        "state/rule/rule/table": watcher.locals["selected_label"],
        "contexts": memories[0].mean(0),
        "latents": memories[1].mean(0),
        "prediction": logits.mean(0).detach(),
    }


def semco(root):
    files = (
        "utils/utils",
        "utils/labels2wv",
        "model/label_embedding_guessor",
        "model/semco",
    )
    code = read(*(root / f"semco/{x}.py" for x in files), AverageMeter=anything())
    vectors = dict(enumerate(toy.VECTORS.astype(float).tolist()))
    code["get_labels2wv_dict"] = lambda *_: vectors
    backbone, head = Backbone(), nn.Linear(toy.FEATURES, toy.CLASSES)
    embed = nn.Sequential(nn.Linear(toy.FEATURES, 2048), nn.ReLU(), nn.Linear(2048, 3))
    layers = {f"projector/Dense_{i}": embed[2 * i] for i in (0, 1)}
    watcher = Watcher(backbone=backbone, head=head, **layers)
    config = anything(eps=None, thr_emb=0.7, thr=0.95, lambda_emb=3, lam_u=1)
    method = anything(
        config=config, device="cpu", dataset_meta={"classes": list(vectors)}
    )
    method.model.side_effect = lambda x: (head(backbone(x)), embed(backbone(x)), None)
    method.label_emb_guessor, _ = code["SemCo"]._get_label_guessor(method)
    code["SemCo"]._train_one_epoch(
        method,
        0,
        toy.STEPS,
        watcher,
        functools.partial(nn.functional.cross_entropy, reduction="none"),
        lambda *pair: 1 - nn.functional.cosine_similarity(*pair),
        anything(),
        watcher.loader(lambda x: (x["labeled"], None, x["labels"])),
        watcher.loader(lambda x: (x["weak"], x["strong"])),
    )
    return watcher.found | {"state/groups": method.label_emb_guessor.label_group_idx}


def shrinkmatch(root):
    args, folder = anything(threshold=0.95), root / "ShrinkMatch/CIFAR"
    meters = dict.fromkeys(("AverageMeter", "ProgressMeter"), anything())
    code = read(
        folder / "shrinkmatch.py",
        folder / "network/shrinkmatch.py",
        args=args,
        **meters,
    )
    model = code["ShrinkMatch"](Backbone(), toy.CLASSES, args=args).requires_grad_()
    model.momentum_update_ema = anything()
    model.DA_queue += 1 / toy.CLASSES  # As later in a run.
    network, names = model.encoder_q, {0: "Dense_0", 1: "LayerNorm_0", 3: "Dense_1"}
    names |= {4: "LayerNorm_1", 6: "Dense_2"}
    layers = {f"projector/{name}": network.head_aux[i] for i, name in names.items()}
    watcher = Watcher(backbone=network.net, head=network.fc, **layers)
    labeled = watcher.loader(lambda x: (x["labeled"], x["labels"], x["labels"]))
    unlabeled = watcher.loader(lambda x: ((x["weak"], x["strong"]), x["indices"]))
    with mock.patch("torch.distributed.get_world_size", lambda: 1):
        accepted = code["train"](
            model,
            watcher,
            anything(),
            labeled,
            unlabeled,
            0,
            toy.STEPS,
            0,
            None,
            1,
            None,
        )
    return watcher.found | {"state/rule": accepted, "state/alignment": model.DA_queue}


def regmixmatch(root, labels_per_class):
    folder = root / "regmixmatch"
    files = (
        folder / f"models/freematch_entropy/freematch{x}.py" for x in ("_utils", "")
    )
    code = read(folder / "train_utils.py", *files, EMA=anything(), open=anything())
    code["json"].loads.return_value = {"distribution": [1]}
    model, watcher = classifier()
    areas, centers = [], []

    def unlabeled(x):
        # It mixes the unsure images first, and draws a column before a row.
        areas[:] = x["areas"].flip(0).tolist()
        centers[:] = (toy.SIDE * x["centers"].flip(0, 1)).int().flatten().tolist()
        return 0, x["weak"], x["strong"]

    method = anything(
        model=model,
        optimizer=watcher,
        it=1,
        lambda_u=1,
        lambda_e=0.01,
        num_eval_iter=99,
    )
    method.cal_time_p_and_p_model = functools.partial(
        code["FreeMatch"].cal_time_p_and_p_model, None
    )
    method.loader_dict = {
        "train_lb": watcher.loader(lambda x: (0, x["labeled"], x["labels"])),
        "train_ulb": watcher.loader(unlabeled),
    }
    args = anything(
        num_classes=toy.CLASSES, num_labels=labels_per_class * toy.CLASSES, tau_m=0.99
    )
    args.configure_mock(num_train_iter=99, amp=False, clip=0, disab_cam=False)
    with (
        mock.patch.multiple(
            np.random,
            rand=lambda: float(~watcher.batch["by_class"]),
            beta=lambda *_: areas.pop(0),
            randint=lambda _: centers.pop(0),
        ),
        mock.patch.multiple(
            torch,
            randperm=lambda count: watcher.batch["order"][:count].argsort(),
            randint=lambda _, high, shape: (
                (watcher.batch["pick"] * high).long().expand(shape)
            ),
        ),
    ):
        code["FreeMatch"].train(method, args)
    names = {"confidence": "time_p", "marginal": "p_model", "histogram": "label_hist"}
    return watcher.found | {f"state/{k}": watcher.locals[x] for k, x in names.items()}


def simpro(root):
    code = read(root / "SimPro/SimPro/train.py", logger=anything())
    model, watcher = classifier()
    uniform = torch.ones(toy.CLASSES) / toy.CLASSES
    args = anything(
        start_epoch=0, epochs=toy.STEPS // 2, eval_step=2, device="cpu", tau=2.0
    )
    args.configure_mock(
        num_classes=toy.CLASSES, threshold=0.95, ema_u=0.9, py_uni=uniform
    )
    args.py_u, args.py_con = (
        uniform,
        torch.tensor(np.bincount(toy.LABELS) / len(toy.LABELS)),
    )
    labeled = watcher.loader(
        lambda x: ((x["labeled"], x["labeled_strong"]), x["labels"])
    )
    unlabeled = watcher.loader(lambda x: ([x[k] for k in VIEWS[2:]], x["indices"]))
    labeled.__len__.return_value = len(toy.LABELS) // toy.LABELED
    unlabeled.__len__.return_value = toy.IMAGES // toy.UNLABELED
    code["train"](
        args, labeled, unlabeled, None, model, watcher, anything(), anything()
    )
    return watcher.found | {
        "state/pool": args.estimated_dis,
        "state/overall": args.adapt_dis,
    }


def abc():
    """USB's loss, added to FixMatch's."""
    (folder,) = importlib.util.find_spec("semilearn").submodule_search_locations
    registry = SimpleNamespace(register=lambda _: lambda x: x)
    path = Path(folder, "imb_algorithms/abc/abc.py")
    code = read(path, ImbAlgorithmBase=object, IMB_ALGORITHMS=registry)
    backbone, own, balanced = (
        Backbone(),
        *(nn.Linear(toy.FEATURES, toy.CLASSES) for _ in range(2)),
    )
    watcher = Watcher(backbone=backbone, **{"head/own": own, "head/balanced": balanced})
    counts, costs = np.bincount(toy.LABELS), nn.functional.cross_entropy
    method = anything(ce_loss=costs, abc_p_cutoff=0.95, epochs=toy.STEPS)
    method.lb_class_dist = torch.tensor(counts.min() / counts)
    method.compute_prob = lambda x: x.softmax(-1)
    for method.epoch, x in enumerate(watcher.batches()):
        draws = iter(x["uniform"].split([toy.LABELED, toy.UNLABELED]))
        method.bernouli_mask = lambda chances, draws=draws: next(draws) < chances
        labeled, weak, strong = (backbone(x[k]) for k in ("labeled", "weak", "strong"))
        confidence, guesses = own(weak).softmax(-1).max(-1)
        consistency = costs(own(strong), guesses, reduction="none") * (
            confidence >= 0.95
        )
        loss = costs(own(labeled), x["labels"]) + consistency.mean()
        loss += code["ABC"].compute_abc_loss(
            method, balanced(labeled), x["labels"], balanced(weak), balanced(strong)
        )
        loss.backward()
        watcher.step()
    return watcher.found | {"prediction": balanced(weak).detach()}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.set_default_dtype(torch.float64)
    with (
        mock.patch("torch.Tensor.cuda", lambda self, *_, **__: self),
        mock.patch.multiple(torch.cuda, Event=anything(), synchronize=anything()),
    ):
        results = {
            f.__name__: f(root) for f in (ups, npmatch, semco, shrinkmatch, simpro)
        }
        results["regmixmatch"] = regmixmatch(root, 4)
        results["regmixmatch with many labels"] = regmixmatch(root, 100)
        results["abc"] = abc()
    arrays = {
        f"{name}/{k}": np.float32(x)
        for name in results
        for k, x in results[name].items()
    }
    np.savez_compressed("tests/testdata/authors.npz", **arrays)
