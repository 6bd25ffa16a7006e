// Serves an exported encoder with ONNX Runtime and our library, and no Python. Each line of
// standard input is one sequence of token ids, and is answered by a line with the model's first
// output.
//
//   c++ -std=c++17 serve.cpp -I$ORT/include -L$ORT/lib -lonnxruntime -o serve
//   echo 101 2307 999 102 | ./serve ./libte_softmax.so folder/model.onnx [cuda]
#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <iterator>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace {

void answer(Ort::Session& session, const std::vector<int64_t>& ids) {
  std::map<std::string, std::vector<int64_t>> rows = {
      {"input_ids", ids},
      {"attention_mask", std::vector<int64_t>(ids.size(), 1)},
      {"token_type_ids", std::vector<int64_t>(ids.size(), 0)}};
  const int64_t shape[] = {1, int64_t(ids.size())};
  const auto host = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  Ort::AllocatorWithDefaultOptions allocator;
  Ort::IoBinding binding(session);
  for (size_t i = 0; i < session.GetInputCount(); ++i) {
    const auto name = session.GetInputNameAllocated(i, allocator);
    std::vector<int64_t>& row = rows.at(name.get());
    binding.BindInput(name.get(), Ort::Value::CreateTensor(host, row.data(), row.size(), shape, 2));
  }
  binding.BindOutput(session.GetOutputNameAllocated(0, allocator).get(), host);
  session.Run(Ort::RunOptions(), binding);

  const Ort::Value result = std::move(binding.GetOutputValues()[0]);
  const float* const values = result.GetTensorData<float>();
  for (size_t i = 0; i < result.GetTensorTypeAndShapeInfo().GetElementCount(); ++i)
    std::cout << (i ? " " : "") << values[i];
  std::cout << std::endl;
}

}  // namespace

int main(int count, char** arguments) try {
  const bool on_gpu = count == 4 && arguments[3] == std::string("cuda");
  if (count != 3 && !on_gpu) {
    std::cerr << "usage: serve LIBRARY MODEL.onnx [cuda]\n";
    return 2;
  }
  Ort::Env environment(ORT_LOGGING_LEVEL_ERROR, "serve");
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[1]);  // without this, the standard operators run
  if (on_gpu) options.AppendExecutionProvider_CUDA(OrtCUDAProviderOptions());
  Ort::Session session(environment, arguments[2], options);

  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    const std::vector<int64_t> ids(std::istream_iterator<int64_t>(words), {});
    if (ids.empty() || !words.eof()) throw std::invalid_argument("expected token ids: " + line);
    answer(session, ids);
  }
} catch (const std::exception& error) {
  std::cerr << "serve: " << error.what() << '\n';
  return 1;
}
