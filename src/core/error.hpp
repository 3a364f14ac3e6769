// Failures travel as exceptions inside the library; the C ABI turns them into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "narrowgauge.h"

namespace ng {

class Error : public std::runtime_error {
 public:
  Error(ng_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] ng_status status() const { return status_; }

 private:
  ng_status status_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(ng_status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

// The message names the argument, its value and the rule. It is only built on failure.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(NG_INVALID_ARGUMENT, parts...);
}

}  // namespace ng
