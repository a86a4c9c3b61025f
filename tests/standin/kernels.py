"""The device's operators: the CPU's, with CUDA's rules about devices, waits, precision and determinism."""

import contextlib
import os
import random
import warnings

import torch
from torch import Tensor

from tests.standin import counts
from tests.standin.runtime import DEVICE, capability, drawing_on_device, wait_for_device
from tests.standin.tensors import CPU_KERNEL, is_pinned, map_tensors, on_device, tensors_in, to_device, to_host

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)

_VIEWS = {"view", "as_strided", "_reshape_alias", "unfold", "set_", "is_set_to", "view_as_real", "view_as_complex"}
_NO_LAUNCH = {"empty", "empty_strided", "resize_", "_local_scalar_dense"}
_COPIES = {"copy_", "_foreach_copy_"}
_INDEXING = {"index", "_index_put_impl_"}  # their indices may be on the host
_READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# CUDA sums these in fp32 and rounds once. A CPU sums some in half, and multiplies up to 50 times more slowly.
_WIDENED = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
_WIDENED |= {"embedding_dense_backward", "native_layer_norm", "native_layer_norm_backward"}
_ATOMIC = {"index_add", "index_add_", "scatter_add", "scatter_add_", "embedding_dense_backward"}


def has_atomics():
    """Whether sums by atomic addition are to come out differently each time, as they do on a GPU."""
    return bool(os.environ.get("STANDIN_ATOMICS")) and not torch.are_deterministic_algorithms_enabled()


def reorder(sums):
    """Change the last bit of some of the values, in place, as another order of summation does."""
    entropy = torch.Generator().manual_seed(random.SystemRandom().getrandbits(63))
    changed = (torch.rand(sums.shape, generator=entropy) < 0.1) & (sums != 0)
    return sums.copy_(torch.where(changed, sums.nextafter(2 * sums), sums))


class _Kernel:
    def __init__(self, operator):
        self._operator, self._name = operator, operator.overloadpacket.__name__
        self._reads_back = bool(_READS_BACK & set(operator.tags)) and self._name not in _INDEXING
        self._draws = torch.Tag.nondeterministic_seeded in operator.tags
        self._is_mutable = operator._schema.is_mutable
        self._widened = self._name in _WIDENED and (self._name == "mm" or not self._is_mutable)

    def __call__(self, *args, **keywords):
        if self._name in _VIEWS:
            return self._operator.redispatch(CPU_KERNEL, *args, **keywords)
        given = {}  # each tensor with its host view, by the view's identity

        def viewed(tensor):
            host = to_host(tensor)
            given[id(host)] = tensor, host
            return host

        host_args, host_keywords = map_tensors(viewed, args), map_tensors(viewed, keywords)
        self._follow_cudas_rules([tensor for tensor, _ in given.values()], args, keywords)
        if "device" in host_keywords:
            host_keywords["device"] = torch.device("cpu")
        with drawing_on_device() if self._draws else contextlib.nullcontext():
            result = self._compute(host_args, host_keywords)
        for tensor, host in given.values() if self._is_mutable else ():
            if host.shape != tensor.shape or host.stride() != tensor.stride():  # an `out=` tensor was resized
                to_device(host, into=tensor)
        if self._name not in _NO_LAUNCH:
            counts.launches[self._name] += self._launches(args)
            if counts.traffic is not None:
                counts.touch(self._name, tensors_in([host_args, host_keywords | {"out": None}, result]))
        return map_tensors(lambda host: given[id(host)][0] if id(host) in given else to_device(host), result)

    def _launches(self, args):
        """A `foreach` over several dtypes falls back to a launch a tensor. Only a copy may convert."""
        if not self._name.startswith("_foreach_"):
            return 1
        dtypes = [{each.dtype for each in tensors_in(part)} for part in args if isinstance(part, list)]
        groups = dtypes if self._name == "_foreach_copy_" else [set().union(*dtypes)]
        return 1 if all(len(group) <= 1 for group in groups) else len(args[0])

    def _follow_cudas_rules(self, tensors, args, keywords):
        name = self._name
        if name == "fill_" and capability() < (7, 5):  # it stands for all kernels of PyTorch's default build
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        on_host = [tensor for tensor in tensors if not on_device(tensor)]
        if name in _COPIES:
            non_blocking = args[2:] == (True,) or keywords.get("non_blocking")
            waits = on_host and not non_blocking
            if non_blocking and any(tensor.is_cpu and not is_pinned(tensor) for tensor in tensors_in(args[1])):
                counts.unpinned_copies[counts.caller()] += 1
        elif name in _INDEXING and on_device(args[0]):
            indices = tensors_in(args[1])
            self._refuse([value for value in tensors_in(args[2:]) if not on_device(value)])
            waits = any(index.dtype == torch.bool or not on_device(index) for index in indices)
        else:
            self._refuse(on_host, scalars_too=name.startswith("_fused_"))
            if self._is_mutable and args and isinstance(args[0], Tensor):
                self._refuse(on_host[:1] if args[0].is_cpu else [], scalars_too=True)
            waits = self._reads_back and keywords.get("output_size") is None
        if waits:
            wait_for_device(name)
        if name == "cumsum" and args[0].is_floating_point() and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError("cumsum_cuda_kernel does not have a deterministic implementation")

    def _refuse(self, on_host, scalars_too=False):
        if any(scalars_too or tensor.dim() for tensor in on_host):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self._operator} got {DEVICE} and cpu"
            )

    def _compute(self, args, keywords):
        if self._name == "histc":  # only CUDA's takes integers
            return self._operator(args[0].double(), *args[1:], **keywords).to(args[0].dtype)
        if self._name == "_fused_adamw_":
            return self._compute_in_whole_vectors(args, keywords)
        dtypes = {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()} if self._widened else ()
        half = next((dtype for dtype in dtypes if dtype in HALF), None)
        if half is None:
            result = self._operator(*args, **keywords)
        else:
            result = self._compute_in_fp32(half, dtypes, args, keywords)
        if self._name in _ATOMIC and result.is_floating_point() and has_atomics():
            reorder(result)
        return result

    def _compute_in_whole_vectors(self, args, keywords):
        """A GPU's threads all run one code. The CPU's kernel rounds the values after its last vector otherwise."""
        lists = args[:5]
        padded = [[torch.nn.functional.pad(each.flatten(), (0, -each.numel() % 16)) for each in own] for own in lists]
        self._operator(*padded, *args[5:], **keywords)
        for tensor, result in zip(tensors_in(lists), tensors_in(padded), strict=True):
            tensor.copy_(result[: tensor.numel()].view(tensor.shape))

    def _compute_in_fp32(self, half, dtypes, args, keywords):
        if len(dtypes) > 1 and self._name != "native_layer_norm_backward":  # which also takes the fp32 statistics
            raise RuntimeError(f"{self._operator} expected one dtype, but got {sorted(map(str, dtypes))}")
        wide = map_tensors(lambda tensor: tensor.float() if tensor.dtype == half else tensor, args)
        if "out" in keywords:
            return keywords["out"].copy_(self._operator(*wide, **keywords | {"out": wide[0].new_empty(0)}))
        result = self._operator(*wide, **keywords)
        if self._name == "native_layer_norm":
            return result[0].to(half), *result[1:]
        return map_tensors(lambda tensor: tensor.to(half), result)


def _convolution_backward(gradient, inputs, weight, *settings):
    return _Kernel(aten.convolution_backward.default)(gradient, inputs, weight, weight.shape[:1], *settings)


def _product_into_fp32(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    """Only CUDA has this form of `addmm`."""
    tensors = total, left, right, out
    if not (all(map(on_device, tensors)) and left.dtype == right.dtype and total.dtype == out_dtype == torch.float32):
        raise RuntimeError("addmm with out_dtype expected operands of one dtype and an fp32 sum, on the same device")
    counts.launches["addmm"] += 1
    counts.touch("addmm", [left, right, out])
    torch.addmm(to_host(total), to_host(left).float(), to_host(right).float(), beta=beta, alpha=alpha, out=to_host(out))
    return out


def register():
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for full_name in torch._C._dispatch_get_all_op_names():
            namespace, _, name = full_name.partition("::")
            stem, _, overload = name.partition(".")
            if namespace != "aten" or has_kernel(full_name, "CompositeImplicitAutograd"):
                continue
            if stem.startswith("_foreach_") or name == "copy_" or has_kernel(full_name, "CPU"):
                library.impl(name, _Kernel(getattr(getattr(aten, stem), overload or "default")), "PrivateUse1")
        library.impl("convolution_overrideable", _Kernel(aten.convolution.default), "PrivateUse1")
        library.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
        library.impl("addmm.dtype_out", _product_into_fp32, "PrivateUse1")
        library.impl("record_stream", lambda *_: None, "PrivateUse1")
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            # `parameter.data = ...` may change the device, as it may between the CPU and CUDA.
            library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    return library
