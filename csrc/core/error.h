// Failures travel as exceptions inside the library and become a status at its C boundary.
#pragma once

#include <sstream>
#include <stdexcept>

#include "te_softmax.h"

namespace ts {

struct Error : std::runtime_error {
  Error(TsStatus status, const std::string& message) : runtime_error(message), status(status) {}
  TsStatus status;
};

template <class... Parts>
[[noreturn]] void fail(TsStatus status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

}  // namespace ts
