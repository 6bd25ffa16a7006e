// The C API over every te-softmax kernel. It knows no framework: PyTorch and ONNX Runtime both
// describe their tensors with these structs. docs/operators.md gives each operator's meaning.
//
// Every call checks its arguments, launches on the caller's stream and never synchronises.
#ifndef TE_SOFTMAX_H_
#define TE_SOFTMAX_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TS_API __attribute__((visibility("default")))
#define TS_MAX_RANK 8

typedef enum { TS_OK = 0, TS_BAD_VALUE = 1, TS_BAD_TYPE = 2, TS_FAILED = 3 } TsStatus;

// The numbers are ONNX's element types.
typedef enum {
  TS_ABSENT = 0,
  TS_FLOAT32 = 1,
  TS_UINT8 = 2,
  TS_INT8 = 3,
  TS_UINT16 = 4,
  TS_INT16 = 5,
  TS_INT32 = 6,
  TS_INT64 = 7,
  TS_BOOL = 9,
  TS_FLOAT16 = 10,
  TS_FLOAT64 = 11,
  TS_UINT32 = 12,
  TS_UINT64 = 13,
  TS_BFLOAT16 = 16,
} TsDtype;

// A zeroed TsTensor is an absent one. Strides count elements.
typedef struct {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[TS_MAX_RANK];
  int64_t strides[TS_MAX_RANK];
} TsTensor;

// TS_CHECK_ONLY checks the inputs' shapes and types. It reads no data and needs no outputs.
typedef enum { TS_CHECK_ONLY = 0, TS_CPU = 1, TS_CUDA = 2 } TsDevice;

typedef void (*TsTask)(void* argument, size_t index);

typedef struct {
  int32_t device;
  int32_t cuda_device;  // -1 for the calling thread's current device
  void* cuda_stream;
  // CUDA: returns 16-byte aligned device memory that stays valid for the work this call puts on
  // the stream, or null. The caller frees it.
  void* (*allocate)(void* owner, size_t bytes);
  // CPU: runs task(argument, i) for each i below count and returns 0. Null means one thread.
  int32_t (*parallel_for)(void* owner, size_t count, TsTask task, void* argument);
  void* owner;
} TsContext;

// Which keys a query may see by position. A window side of -1 is unbounded.
typedef struct {
  int64_t window_left;
  int64_t window_right;
  int32_t causal;
  int32_t top_left;
} TsBand;

// What softmax's forward and backward passes share. With `seqlens` the layout is packed: the
// scores are flat, one [heads, s, s] block per sequence, and `band` is unused.
typedef struct {
  TsTensor seqlens;
  TsTensor seed;  // one int64 on the device; needed when dropout_p > 0
  TsBand band;
  int64_t heads;
  float scale;
  float dropout_p;
  int64_t seqlens_on_host;
} TsSoftmaxOptions;

typedef struct {
  TsTensor scores, mask;
  TsTensor bias;           // packed: one value per key
  TsTensor out;            // contiguous
  TsTensor probabilities;  // optional, contiguous: `out` before dropout
  TsSoftmaxOptions options;
  int64_t mask_hides;  // non-zero: true in the mask means hidden, not attended
  // Optional, dense, floating point: for each head (axis -3), one more logit that is not scaled and
  // has no column.
  TsTensor sinks;
  // Optional, contiguous, float32, shaped as `scores` without its last axis: the weight that each
  // row gives its sink. The backward pass needs it. Rows of no keys are not written.
  TsTensor sink_weights;
} TsSoftmax;

typedef struct {
  TsTensor probabilities, grad_out;
  TsTensor grad_scores;    // contiguous
  TsTensor grad_logits;    // optional, contiguous, float32: the gradient before `scale`
  TsTensor grad_key_bias;  // optional, packed, float32: grad_logits summed per key
  TsSoftmaxOptions options;
  TsTensor sink_weights;  // from the forward pass, if that had sinks
  TsTensor grad_sinks;    // optional, like `sink_weights`: each row's term of its head's sum
} TsSoftmaxBackward;

// With `lengths`, k and v are first written into the caches, which are then attended. With offsets
// the layout is packed: q, k, v, out and their gradients are [tokens, heads, size]. With
// `page_table` too, the caches are [pages, heads, page size, size], and cu_seqlens_k is absent.
typedef struct {
  TsTensor q, k, v, k_cache, v_cache, lengths, cu_seqlens_q, cu_seqlens_k, mask, bias;
  TsTensor seed;  // one int64 on the device; needed when dropout_p > 0
  TsTensor out;
  // Optional, contiguous, float32, for the backward pass: [batch, heads, queries, 2], or
  // [heads, tokens, 2] if packed.
  TsTensor log_sum_exp;
  TsBand band;
  float scale;
  float softcap;  // 0 for none
  float dropout_p;
  int32_t default_scale;         // non-zero: use 1/sqrt(head size) in place of `scale`
  TsTensor sinks, alibi_slopes;  // optional, floating point, one for each query head
  TsTensor page_table;           // optional, [sequences, pages of each]
  // Optional, float32, shaped as `out` without its last axis: the natural log of each denominator.
  TsTensor lse;
  int64_t invariant;  // non-zero: a row's bits do not depend on the rest of the call
  // With int8 pages: float32, shaped as the pages with a last axis of 1.
  TsTensor k_scales, v_scales;
  int64_t overlaps;  // as in TsLinear, if work on the stream writes no input but q, k and v
} TsAttention;

typedef struct {
  TsTensor grad_out, grad_q, grad_k, grad_v;
  TsTensor grad_bias;   // optional, float32, one column per key; broadcast like a bias and added to
  TsAttention forward;  // as it was run on this device, with `out` and `log_sum_exp`
  int64_t deterministic;  // non-zero: add to grad_bias in a fixed order, as the CPU always does
  TsTensor grad_lse;      // optional, like `lse`
  TsTensor grad_sinks;    // optional, like `lse`: each query's term of its head's sum
} TsAttentionBackward;

#define TS_MAX_LOGPROBS 20

// Picks each sequence's next token: penalties, temperature, top-k, top-p, then min-p. CUDA only.
typedef struct {
  TsTensor logits;  // contiguous, float32, [batch, vocabulary]
  // Contiguous, float64, [batch, 4]: the temperature (0 is greedy), top-k (0 keeps all), top-p, and
  // a uniform random number below 1.
  TsTensor draws;
  TsTensor tokens;  // contiguous, int64, [batch]; -1 where a logit is NaN or the largest infinite
  // Optional, as are the next two with it. Contiguous, float64, [batch, 6]: min-p; the repetition,
  // presence and frequency penalties; the sequence's row of `counts`, from 1, or 0 for no
  // penalties; and how many log-probabilities it wants, or 0. The first is the picked token's.
  TsTensor controls;
  // Contiguous, int32, [rows, vocabulary]: twice the times that a token was picked, plus 1 if the
  // prompt has it. Updated in place.
  TsTensor counts;
  // Contiguous, float32, [batch, 1 + TS_MAX_LOGPROBS, 2]: a token and its log-probability before
  // penalties and temperature. After the picked token come the likeliest, in any order, then zeros.
  TsTensor logprobs;
} TsNextToken;

// The next five calls run only on CUDA. Their tensors are contiguous and 16-byte aligned. All axes
// of `x` but the last count its rows, whose width is a multiple of 8.

typedef struct {
  TsTensor weights;  // float32, [1 or 2, width]: the scale, then any shift
  float epsilon;
  int32_t centred;  // non-zero: a layer norm, which takes the mean off; zero: an RMS norm
} TsNormOptions;

#define TS_MAX_NORM_WIDTH 8192

// out = norm(x) + residual
typedef struct {
  TsTensor x;
  TsTensor residual;  // optional
  TsTensor out;
  TsNormOptions norm;
  int64_t overlaps;  // as in TsLinear
} TsNorm;

#define TS_WEIGHT_BLOCK 32

typedef enum { TS_IDENTITY, TS_RELU, TS_GELU, TS_GELU_TANH, TS_SILU } TsActivation;

// out = activation(norm(x) weights + bias) + residual. Many rows may be multiplied by cuBLAS,
// whose libcublasLt is loaded at the first such call.
typedef struct {
  TsTensor x;
  // One to three of [width, columns], whose products stand side by side. Each has a multiple of 8
  // columns, and may be some of the columns of a wider matrix.
  TsTensor weights[3];
  // With these, a weight is (value - zero) * scale, and each TS_WEIGHT_BLOCK along the width share
  // a scale, of the type of `x`, and a zero. int8 values have no zeros. uint8 values and zeros hold
  // two columns in a byte, the first in its low half. Rows of values are multiples of 16 bytes. A
  // head is int8, and its width a multiple of 64.
  TsTensor scales[3], zeros[3];
  TsTensor bias;      // optional, of the type of `out`: one for each of those columns
  TsTensor residual;  // optional, like `out`
  TsTensor out;
  TsNormOptions norm;  // absent weights mean none
  int32_t activation;
  int32_t gated;  // non-zero: two products, of which the first is activated and scales the second
  // Non-zero: one matrix of [columns, width], with any number of columns, and `out` in float32.
  // There is then no activation and no residual.
  int32_t head;
  int32_t invariant;  // non-zero: a row's bits do not depend on the other rows
  // Non-zero: on Hopper it starts while the launch before it runs. Work on the stream must then
  // write no input but `x` and `residual`.
  int64_t overlaps;
} TsLinear;

// out = table[indices] + residual. A negative index counts from the end, and one that is out of
// range reads zeros.
typedef struct {
  TsTensor table;     // [rows, width]
  TsTensor scales;    // only for an int8 table: one for each TS_WEIGHT_BLOCK of a row
  TsTensor indices;   // int32 or int64. With a residual, two axes are broadcast to its own
  TsTensor residual;  // optional, like `out`
  TsTensor out;       // [the indices' axes, width]
  int32_t zero_row;   // non-zero: the index 0 reads zeros, and the table's rows count from 1
  int32_t overlaps;   // non-zero: on Hopper the next launch may start before the last has ended
} TsLookup;

// Rotary positions for queries and keys, whose head size is a multiple of 8, up to 256.
typedef struct {
  // float32, [positions, turned]: half a row of cosines, then the sines. So many of a head's first
  // elements turn, a multiple of 16.
  TsTensor angles;
  TsTensor positions;  // int64, one for each token; without angles for it, what would turn is NaN
  TsTensor norms;      // optional, float32, [2, head size]: RMS norms of queries and keys, first
  float epsilon;
  int32_t interleaved;  // non-zero: neighbours turn together; zero: the two halves of what turns
} TsRotation;

// Puts the heads of each row in order, as queries, keys and then values, and rotates the first two.
typedef struct {
  TsTensor x;
  TsTensor sources;  // int32, [heads]: which head of `x` goes there; without one it is NaN
  TsTensor out;      // like `x`
  TsRotation rotation;
  int64_t q_heads, k_heads;
  int64_t overlaps;  // as in TsLinear
} TsRotate;

// Attention with a cache in q's type, whose queries and new keys are rotated on their way there.
// Values are as wide as keys.
typedef struct {
  TsAttention attention;
  TsRotation rotation;
} TsRotaryAttention;

TS_API TsStatus ts_softmax(const TsSoftmax* call, const TsContext* context);
TS_API TsStatus ts_softmax_backward(const TsSoftmaxBackward* call, const TsContext* context);
TS_API TsStatus ts_attention(const TsAttention* call, const TsContext* context);
TS_API TsStatus ts_attention_backward(const TsAttentionBackward* call, const TsContext* context);
TS_API TsStatus ts_next_token(const TsNextToken* call, const TsContext* context);
TS_API TsStatus ts_norm(const TsNorm* call, const TsContext* context);
TS_API TsStatus ts_linear(const TsLinear* call, const TsContext* context);
TS_API TsStatus ts_lookup(const TsLookup* call, const TsContext* context);
TS_API TsStatus ts_rotate(const TsRotate* call, const TsContext* context);
TS_API TsStatus ts_rotary_attention(const TsRotaryAttention* call, const TsContext* context);

// Copies bytes within the context's device, or to a GPU from pinned memory.
TS_API TsStatus ts_copy(void* to, const void* from, size_t bytes, const TsContext* context);

// The message of the calling thread's last failure.
TS_API const char* ts_last_error(void);

// The CUDA architectures compiled in, separated by spaces. Empty in a CPU-only build.
TS_API const char* ts_cuda_architectures(void);
// Names the GPU if our kernels can run on it. Otherwise fails, and ts_last_error says why.
TS_API TsStatus ts_cuda_device(int32_t index, char* name, size_t capacity);
// The vector instructions the CPU kernels use on this machine.
TS_API const char* ts_cpu_instructions(void);

// Kernels are numbered from 0; the name is null past the last. Counts cover the whole process.
TS_API const char* ts_kernel_name(int32_t kernel);
TS_API int64_t ts_kernel_launches(int32_t kernel);

#ifdef __cplusplus
}
#endif
#endif  // TE_SOFTMAX_H_
