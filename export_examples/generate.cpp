// Generates with an exported decoder, ONNX Runtime and our library, and no Python. Each line of
// standard input is a prompt of token ids, and is answered by a line with COUNT greedy
// tokens. It does not read the manifest, so keep within its max_positions and short_context.
//
//   c++ -std=c++17 generate.cpp -I$ORT/include -L$ORT/lib -lonnxruntime -o generate
//   echo 464 3616 286 1204 318 | ./generate ./libte_softmax.so folder/model.onnx 20 [cuda]
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <iostream>
#include <iterator>
#include <memory>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

namespace {

const auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);

template <class T>
void bind_input(Ort::IoBinding& binding, const char* name, T* data, std::vector<int64_t> shape) {
  binding.BindInput(name,
                    Ort::Value::CreateTensor(host, data, shape.back(), shape.data(), shape.size()));
}

// Each cache is one buffer, bound as both its past and its present, so a step writes in place.
std::vector<Ort::Value> bind_caches(Ort::Session& session, Ort::IoBinding& binding,
                                    Ort::Allocator& device, int64_t capacity) {
  std::vector<Ort::Value> caches;
  for (size_t i = 0; i < session.GetInputCount(); ++i) {
    const std::string name =
        session.GetInputNameAllocated(i, Ort::AllocatorWithDefaultOptions()).get();
    if (name.rfind("past.", 0) != 0) continue;
    const Ort::TypeInfo type = session.GetInputTypeInfo(i);
    const auto tensor = type.GetTensorTypeAndShapeInfo();
    const int64_t shape[] = {1, tensor.GetShape()[1], capacity, tensor.GetShape()[3]};
    caches.push_back(Ort::Value::CreateTensor(device, shape, 4, tensor.GetElementType()));
    binding.BindInput(name.c_str(), caches.back());
    binding.BindOutput(("present" + name.substr(4)).c_str(), caches.back());
  }
  return caches;
}

void generate(Ort::Session& session, Ort::Allocator& device, std::vector<int64_t> ids, int count) {
  const int64_t capacity = ids.size() + count;
  Ort::IoBinding binding(session);
  binding.BindOutput("logits", host);
  const auto caches = bind_caches(session, binding, device, capacity);
  const auto is_real = std::make_unique<bool[]>(capacity);
  std::fill_n(is_real.get(), capacity, true);
  bind_input(binding, "attention_mask", is_real.get(), {1, capacity});

  int64_t length = 0;
  for (int step = 0; step < count; ++step) {  // the first runs the prompt
    const int64_t tokens = ids.size();
    std::vector<int64_t> positions(tokens);
    std::iota(positions.begin(), positions.end(), length);
    bind_input(binding, "input_ids", ids.data(), {1, tokens});
    bind_input(binding, "position_ids", positions.data(), {1, tokens});
    bind_input(binding, "lengths", &length, {1});
    session.Run(Ort::RunOptions(), binding);

    const Ort::Value result = std::move(binding.GetOutputValues()[0]);
    const float* const logits = result.GetTensorData<float>();
    const size_t vocabulary = result.GetTensorTypeAndShapeInfo().GetElementCount();
    ids = {std::max_element(logits, logits + vocabulary) - logits};
    length += tokens;
    std::cout << (step ? " " : "") << ids[0] << std::flush;
  }
  std::cout << std::endl;
}

}  // namespace

int main(int count, char** arguments) try {
  const bool on_gpu = count == 5 && arguments[4] == std::string("cuda");
  if ((count != 4 && !on_gpu) || std::atoi(arguments[3]) < 1) {
    std::cerr << "usage: generate LIBRARY MODEL.onnx COUNT [cuda]\n";
    return 2;
  }
  Ort::Env environment(ORT_LOGGING_LEVEL_ERROR, "generate");
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[1]);
  if (on_gpu) options.AppendExecutionProvider_CUDA(OrtCUDAProviderOptions());
  Ort::Session session(environment, arguments[2], options);
  const Ort::MemoryInfo memory(on_gpu ? "Cuda" : "Cpu", OrtArenaAllocator, 0, OrtMemTypeDefault);
  Ort::Allocator device(session, memory);

  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    const std::vector<int64_t> ids(std::istream_iterator<int64_t>(words), {});
    if (ids.empty() || !words.eof()) throw std::invalid_argument("expected token ids: " + line);
    generate(session, device, ids, std::atoi(arguments[3]));
  }
} catch (const std::exception& error) {
  std::cerr << "generate: " << error.what() << '\n';
  return 1;
}
