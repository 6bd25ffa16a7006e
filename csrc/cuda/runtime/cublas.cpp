// Declares the part of cublasLt.h that it uses, so the build needs no cuBLAS. That part is the same
// in CUDA 12 and 13.
#include "cuda/runtime/cublas.h"

#include <dlfcn.h>
#include <library_types.h>

#include <map>
#include <memory>
#include <mutex>

#include "core/error.h"

namespace ts::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 16 << 20, kWorkspaceAlignment = 256;
constexpr int kNotSupported = 15;                                      // cublasStatus_t
constexpr int kCompute32F = 68;                                        // cublasComputeType_t
constexpr int kTransposeA = 3, kEpilogue = 7, kBiasPointer = 8;        // attributes of a product
constexpr int kMostWorkspace = 1, kReductions = 3, kAlignmentOfA = 5;  // preferences
constexpr uint32_t kBiasEpilogue = 4, kReduceInComputeType = 2;

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int state;
  float waves;
  int reserved[4];
};

using Handle = void*;

// X(name, parameters). Each returns a status.
// clang-format off
#define TS_CUBLAS_FUNCTIONS(X) \
  X(Create, (Handle*)) \
  X(MatmulDescCreate, (Handle*, int, cudaDataType)) \
  X(MatmulDescSetAttribute, (Handle, int, const void*, size_t)) \
  X(MatmulDescDestroy, (Handle)) \
  X(MatrixLayoutCreate, (Handle*, cudaDataType, uint64_t, uint64_t, int64_t)) \
  X(MatrixLayoutDestroy, (Handle)) \
  X(MatmulPreferenceCreate, (Handle*)) \
  X(MatmulPreferenceSetAttribute, (Handle, int, const void*, size_t)) \
  X(MatmulPreferenceDestroy, (Handle)) \
  X(MatmulAlgoGetHeuristic, (Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, Heuristic*, int*)) \
  X(Matmul, (Handle, Handle, const void*, const void*, Handle, const void*, Handle, const void*, const void*, Handle, void*, Handle, const void*, void*, size_t, cudaStream_t))
// clang-format on

// ONNX Runtime's CUDA provider has already loaded one.
void* open_library() {
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
      if (void* const library = dlopen(name, RTLD_NOW | only_if_loaded)) return library;
    }
  }
  fail(TS_FAILED, "a product of many rows needs cuBLAS; put libcublasLt.so.13 on the library path");
}

struct Functions {
  void* const library = open_library();
#define TS_MEMBER(name, parameters) \
  int(*name) parameters = reinterpret_cast<decltype(name)>(dlsym(library, "cublasLt" #name));
  TS_CUBLAS_FUNCTIONS(TS_MEMBER)
#undef TS_MEMBER
};

const Functions& lt() {
  static const Functions functions;
  return functions;
}

void require_cublas(int status) {
  if (status) fail(TS_FAILED, "cuBLAS failed with status ", status);
}

// Of the current GPU. Threads may share it.
Handle handle_of(const Gpu& gpu) {
  static std::mutex mutex;
  static auto& handles = *new std::map<const Gpu*, Handle>;
  const std::lock_guard lock(mutex);
  Handle& handle = handles[&gpu];
  if (!handle) require_cublas(lt().Create(&handle));
  return handle;
}

using Owner = std::unique_ptr<void, int (*)(Handle)>;

template <class Create, class... Arguments>
Owner made(Create create, int (*destroy)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  require_cublas(create(&handle, arguments...));
  return {handle, destroy};
}

template <class Set, class Value>
void set(Set function, const Owner& owner, int attribute, Value value) {
  require_cublas(function(owner.get(), attribute, &value, sizeof value));
}

// cuBLAS stores columns together, so it sees each of our matrices transposed.
Owner layout(int dtype, uint64_t rows, uint64_t columns, int64_t pitch) {
  const cudaDataType type = dtype == TS_FLOAT32   ? CUDA_R_32F
                            : dtype == TS_FLOAT16 ? CUDA_R_16F
                                                  : CUDA_R_16BF;
  return made(lt().MatrixLayoutCreate, lt().MatrixLayoutDestroy, type, columns, rows, pitch);
}

}  // namespace

Cublas::Cublas(const Launcher& launch) : launch_(launch) {
  const auto start =
      reinterpret_cast<uintptr_t>(launch.allocate(kWorkspaceBytes + kWorkspaceAlignment));
  workspace_ = reinterpret_cast<void*>(round_up(start, kWorkspaceAlignment));
}

void Cublas::multiply(const Product& p) const {
  const Owner product =
      made(lt().MatmulDescCreate, lt().MatmulDescDestroy, kCompute32F, CUDA_R_32F);
  set(lt().MatmulDescSetAttribute, product, kTransposeA, int32_t{p.is_transposed});
  // A result of a wider type can have no epilogue, so there the bias is a residual with one row.
  const bool bias_is_residual = p.bias && p.out_dtype != p.dtype;
  if (p.bias && !bias_is_residual) {
    set(lt().MatmulDescSetAttribute, product, kEpilogue, kBiasEpilogue);
    set(lt().MatmulDescSetAttribute, product, kBiasPointer, p.bias);
  }
  const void* const residual = bias_is_residual ? p.bias : p.residual;
  const Owner weights = p.is_transposed ? layout(p.dtype, p.columns, p.depth, p.weight_pitch)
                                        : layout(p.dtype, p.depth, p.columns, p.weight_pitch),
              x = layout(p.dtype, p.rows, p.depth, p.depth),
              added = layout(p.out_dtype, p.rows, p.columns, bias_is_residual ? 0 : p.out_pitch),
              out = layout(p.out_dtype, p.rows, p.columns, p.out_pitch);

  const Owner wishes = made(lt().MatmulPreferenceCreate, lt().MatmulPreferenceDestroy);
  set(lt().MatmulPreferenceSetAttribute, wishes, kMostWorkspace, uint64_t{kWorkspaceBytes});
  set(lt().MatmulPreferenceSetAttribute, wishes, kReductions, kReduceInComputeType);
  for (int matrix = 0; matrix < 4; ++matrix)
    set(lt().MatmulPreferenceSetAttribute, wishes, kAlignmentOfA + matrix, uint32_t{16});

  const Handle handle = handle_of(launch_.gpu());
  Heuristic best{};
  int found = 0;
  const int status =
      lt().MatmulAlgoGetHeuristic(handle, product.get(), weights.get(), x.get(), added.get(),
                                  out.get(), wishes.get(), 1, &best, &found);
  if (status != kNotSupported) require_cublas(status);
  if (!found) fail(TS_FAILED, "cuBLAS has no kernel for a product of these types on this GPU");
  const float one = 1, residual_factor = residual ? 1 : 0;
  require_cublas(lt().Matmul(handle, product.get(), &one, p.weights, weights.get(), p.x, x.get(),
                             &residual_factor, residual ? residual : p.out, added.get(), p.out,
                             out.get(), best.algorithm, workspace_, kWorkspaceBytes,
                             launch_.stream()));
}

}  // namespace ts::cuda
