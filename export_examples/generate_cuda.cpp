// Generates on a GPU with a tuned decoder, and no Python. Each step is one CUDA graph, and its
// token is picked on the GPU. Each line of standard input is a prompt of token ids, and is answered
// by a line with COUNT greedy tokens. Together they must fit CAPACITY and the manifest's limits.
//
//   te-softmax tune folder folder/tuned.onnx
//   nvcc generate_cuda.cpp -Icsrc/include -I$ORT/include -L$ORT/lib -L. -lonnxruntime -lte_softmax
//   echo 464 3616 286 1204 318 | ./a.out ./libte_softmax.so folder/tuned.onnx 20 1024
#include <cuda_runtime.h>
#include <onnxruntime_cxx_api.h>
#include <te_softmax.h>

#include <chrono>
#include <iostream>
#include <iterator>
#include <memory>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

namespace {

using Sizes = std::vector<int64_t>;

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Memory outside ONNX Runtime's arena, which a replayed graph may write anywhere in.
template <class T>
T* on_gpu(size_t count, int byte = 0) {
  T* data;
  require(cudaMalloc(&data, count * sizeof(T)));
  require(cudaMemset(data, byte, count * sizeof(T)));
  require(cudaDeviceSynchronize());  // our stream does not wait for the memset
  return data;
}

Ort::Value tensor(void* data, const Sizes& shape, ONNXTensorElementDataType type) {
  static const Ort::MemoryInfo gpu("Cuda", OrtDeviceAllocator, 0, OrtMemTypeDefault);
  return Ort::Value::CreateTensor(gpu, data, SIZE_MAX, shape.data(), shape.size(), type);
}

Ort::Session open(const Ort::Env& environment, const char* library, const char* model,
                  cudaStream_t stream) {
  const OrtApi& api = Ort::GetApi();
  OrtCUDAProviderOptionsV2* cuda;
  const char *keys[] = {"enable_cuda_graph", "use_tf32"}, *values[] = {"1", "0"};
  Ort::ThrowOnError(api.CreateCUDAProviderOptions(&cuda));
  Ort::ThrowOnError(api.UpdateCUDAProviderOptions(cuda, keys, values, 2));
  Ort::ThrowOnError(api.UpdateCUDAProviderOptionsWithValue(cuda, "user_compute_stream", stream));
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(library);
  options.AppendExecutionProvider_CUDA_V2(*cuda);
  api.ReleaseCUDAProviderOptions(cuda);
  return {environment, model, options};
}

class Decoder {
 public:
  Decoder(Ort::Session& session, cudaStream_t stream, int64_t capacity)
      : session_(session), binding_(session), stream_(stream), capacity_(capacity) {
    // Each cache is one buffer, bound as both its past and its present, so a step writes in place.
    for (size_t i = 0; i < session.GetInputCount(); ++i) {
      const std::string name =
          session.GetInputNameAllocated(i, Ort::AllocatorWithDefaultOptions()).get();
      if (name.rfind("past.", 0) != 0) continue;
      const Ort::TypeInfo type = session.GetInputTypeInfo(i);
      const auto info = type.GetTensorTypeAndShapeInfo();
      const Sizes shape = {1, info.GetShape()[1], capacity, info.GetShape()[3]};
      const Ort::Value cache =
          tensor(on_gpu<float>(shape[1] * capacity * shape[3]), shape, info.GetElementType());
      binding_.BindInput(name.c_str(), cache);
      binding_.BindOutput(("present" + name.substr(4)).c_str(), cache);
    }
    binding_.BindInput("attention_mask", tensor(on_gpu<bool>(capacity, 1), {1, capacity},
                                                ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL));
    const int64_t words = session.GetOutputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape()[1];
    pick_.logits = {on_gpu<float>(words), TS_FLOAT32, 2, {1, words}, {words, 1}};
    pick_.draws = {on_gpu<double>(4), TS_FLOAT64, 2, {1, 4}, {4, 1}};  // zeros are greedy
    pick_.tokens = {ids_, TS_INT64, 1, {1}, {1}};                      // the next step's input
    binding_.BindOutput("logits",
                        tensor(pick_.logits.data, {1, words}, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT));
    Sizes counting(capacity);
    std::iota(counting.begin(), counting.end(), 0);
    copy(counting_, counting.data(), capacity);
    without_graph_.AddConfigEntry("gpu_graph_id", "-1");
    // The longest run comes first, so that no buffer of the graph's moves later.
    run(without_graph_, capacity, counting_);
  }

  Sizes generate(const Sizes& prompt, int64_t count) {
    const int64_t length = prompt.size();
    if (length + count > capacity_) throw std::length_error("the tokens exceed the capacity");
    copy(ids_, prompt.data(), length);
    run(without_graph_, length, counting_);
    copy(answer_, ids_, 1);
    require(cudaStreamSynchronize(stream_));
    const auto start = std::chrono::steady_clock::now();
    for (int64_t step = 1; step < count; ++step) {
      copy(position_, counting_ + length + step - 1, 1);
      run(with_graph_, 1, position_);
      copy(answer_ + step, ids_, 1);
    }
    Sizes answer(count);
    copy(answer.data(), answer_, count);
    require(cudaStreamSynchronize(stream_));
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    if (count > 1) std::cerr << time.count() / (count - 1) << " microseconds a step\n";
    return answer;
  }

 private:
  void copy(int64_t* to, const int64_t* from, int64_t count) {
    require(cudaMemcpyAsync(to, from, count * sizeof(int64_t), cudaMemcpyDefault, stream_));
  }

  // The first position is also the number of tokens in the cache.
  void run(const Ort::RunOptions& options, int64_t tokens, int64_t* positions) {
    constexpr auto kType = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
    binding_.BindInput("input_ids", tensor(ids_, {1, tokens}, kType));
    binding_.BindInput("position_ids", tensor(positions, {1, tokens}, kType));
    binding_.BindInput("lengths", tensor(positions, {1}, kType));
    session_.Run(options, binding_);
    const TsContext context{TS_CUDA, 0, stream_};
    if (ts_next_token(&pick_, &context) != TS_OK) throw std::runtime_error(ts_last_error());
  }

  Ort::Session& session_;
  Ort::IoBinding binding_;
  cudaStream_t stream_;
  int64_t capacity_;
  int64_t *ids_ = on_gpu<int64_t>(capacity_), *answer_ = on_gpu<int64_t>(capacity_);
  int64_t *counting_ = on_gpu<int64_t>(capacity_), *position_ = on_gpu<int64_t>(1);
  Ort::RunOptions with_graph_, without_graph_;
  TsNextToken pick_{};
};

}  // namespace

int main(int count, char** arguments) try {
  if (count != 5 || std::atoi(arguments[3]) < 1 || std::atoi(arguments[4]) < 2) {
    std::cerr << "usage: generate_cuda LIBRARY TUNED.onnx COUNT CAPACITY\n";
    return 2;
  }
  cudaStream_t stream;
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const Ort::Env environment(ORT_LOGGING_LEVEL_ERROR, "generate_cuda");
  Ort::Session session = open(environment, arguments[1], arguments[2], stream);
  Decoder decoder(session, stream, std::atoi(arguments[4]));

  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    const Sizes prompt(std::istream_iterator<int64_t>(words), {});
    if (prompt.empty() || !words.eof()) throw std::invalid_argument("expected token ids: " + line);
    for (const int64_t token : decoder.generate(prompt, std::atoi(arguments[3])))
      std::cout << token << ' ';
    std::cout << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << "generate_cuda: " << error.what() << '\n';
  return 1;
}
