"""What fp16 kernels are known to hold in fp16 between their inputs and their result, and how that is known.

LayerNormalization, RMSNormalization and GroupNormalization compute in their `stash_type`, which is FP32 unless the
model says otherwise. On WebGPU these, InstanceNormalization, LpNormalization, MultiHeadAttention, Sigmoid, Tanh, Erf
and every Gelu were measured to keep FP32's range inside. So they have no entry.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Citation:
    runtime: str
    basis: str  # a measurement, or the address of a public report


@dataclass(frozen=True)
class KernelFact:
    name: str
    holds: str  # the inner value, as a noun phrase
    range_sources: tuple[Citation, ...]  # where that value has fp16's range
    precision_sources: tuple[Citation, ...]  # where it has fp16's precision

    @property
    def runtimes(self) -> str:
        """Names those on which it overflows."""
        *others, last = (source.runtime for source in self.range_sources)
        return f"{', '.join(others)} and {last}" if others else last


WEBGPU = Citation("ONNX Runtime's WebGPU provider", "measured with onnxruntime-ep-webgpu 0.5 on lavapipe")
_NCNN = Citation("ncnn on Vulkan", "https://github.com/Tencent/ncnn/issues/3561")
_LITERT = Citation("LiteRT's GPU delegate", "https://github.com/google-ai-edge/LiteRT/issues/9249")
_BURN = Citation("Burn", "https://github.com/tracel-ai/burn/issues/4770")
_MIGRAPHX = Citation("MIGraphX", "https://github.com/ROCm/AMDMIGraphX/issues/850")
_MIOPEN = Citation("MIOpen", "https://github.com/ROCm/MIOpen/issues/2109")
_NEURAL_ENGINE = Citation("Core ML on Apple's Neural Engine", "https://github.com/apple/coremltools/issues/2687")
_ONNX = Citation("runtimes that obey its stash_type", "https://onnx.ai/onnx/operators/onnx__LayerNormalization.html")

POOL = KernelFact("pool", "the sum over its window", (WEBGPU, _NCNN), (WEBGPU, _MIOPEN))
MEAN = KernelFact("mean", "the sum that it takes the mean of", (WEBGPU, _NCNN, _LITERT, _BURN), (WEBGPU,))
SUM = KernelFact("sum", "its running sum", (WEBGPU, _LITERT, _MIGRAPHX), (WEBGPU,))
SQUARES = KernelFact("squares", "its sum of squares", (WEBGPU,), (WEBGPU,))
EXPONENTIALS = KernelFact("exponentials", "its sum of exponentials", (WEBGPU,), (WEBGPU,))
SOFTMAX = KernelFact("softmax", "the sum that it divides by", (WEBGPU,), (WEBGPU,))
PRODUCT = KernelFact("product", "its running sum of products", (WEBGPU, _MIGRAPHX), (WEBGPU,))
# WebGPU's kernel cannot overflow, but it loses small results in 1 + exp(x).
SOFTPLUS = KernelFact("softplus", "exp(x)", (_NEURAL_ENGINE,), (WEBGPU,))
VARIANCE = KernelFact("variance", "the sum of squares for its variance", (_ONNX,), (_ONNX,))

FACTS = (POOL, MEAN, SUM, SQUARES, EXPONENTIALS, SOFTMAX, PRODUCT, SOFTPLUS, VARIANCE)

# How WebGPU's shaders share out a sum: each lane adds every so-manyth term, and a tree adds the lanes.
REDUCTION_LANES, SOFTMAX_LANES, POOL_LANES = 64, 256, 128
MOST_POOLS_IN_LANES = 8192  # measured: with 18,496 results, each is summed by one thread
