"""Tensors of every kind, and autograd's graphs."""

import threading

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

torch.set_num_threads(1)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.kept = x + 1
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient + 0 * ctx.saved_tensors[0]


@torch.compile(backend="eager")
def compiled(x):
    return x.sin() * 2


class Job:
    def __init__(self, random):
        self.random = random
        torch.manual_seed(random.randrange(1000))
        self.model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.plain = [torch.ones(8) for _ in range(4)]
        self.leaves = [torch.ones(8, requires_grad=True) for _ in range(4)]
        self.results = [leaf * 2 for leaf in self.leaves]
        self.sparse = torch.eye(8).to_sparse()
        self.others = {}

    def _size(self):
        return self.random.randrange(1, 50_000)

    def _result(self):
        index = self.random.randrange(4)
        self.results[index] = self.model(self.random.choice(self.leaves)).tanh()
        return self.results[index]

    def resize(self):
        return self.random.choice(self.plain).resize_(self._size()).fill_(1).sum().item()

    def set_storage(self):
        for _ in range(8):
            self.random.choice(self.plain).set_(torch.ones(self._size()))

    def set_storage_that_numpy_owns(self):
        tensor = self.others["borrowed"] = torch.ones(1, dtype=torch.float64)
        for _ in range(8):
            tensor.set_(torch.from_numpy(np.ones(self._size())))

    def assign_data(self):
        for _ in range(8):
            self.random.choice(self.plain).data = torch.ones(self._size())

    def resize_storage(self):
        tensor = self.others["sharded"] = torch.ones(self._size())
        tensor.untyped_storage().resize_(0)
        tensor.untyped_storage().resize_(4 * tensor.numel())
        return tensor.fill_(2).sum().item()

    def share(self):
        self.others["shared"] = torch.ones(64)
        self.others["lazy"] = self.others["shared"]._lazy_clone()
        self.others["shared"].share_memory_()
        return self.others["lazy"].add_(1).sum().item()

    def swap(self):
        self.others["one"], self.others["other"] = torch.ones(3), torch.ones(4, requires_grad=True)
        (self.others["other"] * 2).sum().backward()
        torch.utils.swap_tensors(self.others["one"], self.others["other"])

    def convert_the_model(self):
        self.model.double().float()

    def work_in_place(self):
        result = self.others["in place"] = self._result() * 1
        for _ in range(8):
            result.mul_(self.leaves[0]).relu_()
            result = self.others["in place"] = result * 1
        return result.sum().item()

    def write_through_views(self):
        base = self._result() * 1
        views = self.others["views"] = [base[:4], base[2:6], base.view(2, 4)]
        for _ in range(4):
            base.mul_(1.1)
        total = sum((view * 0.1 * (index + 1)).sum() for index, view in enumerate(views))
        order = [view.grad_fn._sequence_nr() < total.grad_fn._sequence_nr() for view in views]
        newer = [view.grad_fn._sequence_nr() > base.grad_fn._sequence_nr() for view in views]
        return order, newer, torch.autograd.grad(total, self.model[0].bias)[0].tolist()

    def train(self):
        self.optimizer.zero_grad(set_to_none=self.random.random() < 0.5)
        loss = self._result().square().sum()
        loss.backward(retain_graph=self.random.random() < 0.5)
        self.optimizer.step()
        return loss.item()

    def differentiate_twice(self):
        (self.others["first"],) = torch.autograd.grad(
            self._result().sum(), self.model[0].weight, create_graph=True
        )
        self.others["first"].square().sum().backward()

    def replace_gradients(self):
        for leaf in self.leaves:
            leaf.grad = torch.ones(8) if self.random.random() < 0.5 else None

    def detach(self):
        self._result().detach_()

    def freeze(self):
        self.leaves[3].requires_grad_(False).requires_grad_(True)

    def hook(self):
        result, calls = self._result(), []
        result.retain_grad()
        handle = result.register_hook(lambda gradient: calls.append(1))
        result.sum().backward()
        handle.remove()
        return calls, result.grad.tolist()

    def pack_what_is_saved(self):
        calls = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: [tensor.detach()], lambda packed: calls.append(1) or packed[0]
        ):
            result = self._result()
        result.sum().backward()
        return len(calls)

    def recompute(self):
        calls = []
        result = self.others["recomputed"] = checkpoint(
            lambda x: calls.append(1) or self.model(x).sin(),
            self.leaves[0],
            use_reentrant=self.random.random() < 0.5,
        )
        result.sum().backward()
        return len(calls)

    def use_a_custom_function(self):
        self.others["custom"] = Twice.apply(self._result())
        self.others["custom"].sum().backward()

    def use_compiled_code(self):
        self.others["compiled"] = compiled(self.leaves[0])
        return self.others["compiled"].sum().item()

    def transform(self):
        def function(x):
            self.others["wrapped"] = inner = x.sin().mul_(2)
            return inner.sum()

        mapped = torch.func.vmap(torch.func.grad(function))(torch.ones(3, 8))
        return mapped.sum().item(), torch.func.functionalize(function)(torch.ones(8)).item()

    def differentiate_forwards(self):
        with torch.autograd.forward_ad.dual_level():
            self.others["dual"] = torch.autograd.forward_ad.make_dual(torch.ones(8), torch.ones(8))
            self.others["dual"].mul_(2)

    def change_a_sparse_tensor(self):
        for _ in range(4):
            self.sparse.zero_().add_(torch.rand(8, 8).round().to_sparse())
        self.others["rows"] = self.sparse.to_sparse_csr()
        return self.sparse.to_dense().sum().item()

    def make_odd_tensors(self):
        parts = [torch.ones(2, 3), torch.ones(4, 3)]
        self.others["odd"] = [
            torch.ones(8, device="meta"),
            torch.nested.nested_tensor(parts),
            torch.nested.nested_tensor(parts, layout=torch.jagged),
            torch.ones(4, 4).to_mkldnn(),
            torch.ones(4, dtype=torch.complex64).conj(),
            torch._efficientzerotensor(4),
            torch.nn.LazyLinear(4),
        ]
        with torch.inference_mode():
            self.others["inference"] = torch.ones(8)[2:].add_(1)

    def train_on_another_thread(self):
        thread = threading.Thread(target=self._result().sum().backward)
        thread.start()
        self.resize()
        thread.join()
