// What every entry point does where C meets C++: read the arguments, find the back end, catch errors.
#pragma once

#include <cstddef>
#include <exception>
#include <string>
#include <vector>

#include "api/reader.hpp"
#include "api/sized.hpp"
#include "core/backend.hpp"

namespace ng::api {

ng_status record_failure(ng_status status, const char* message) noexcept;

// Joins them, and keeps the text alive until this thread's next call.
const char* keep_lines(const std::vector<std::string>& lines);

template <class Call>
ng_status guarded(const Call& call) noexcept {
  try {
    call();
    return NG_OK;
  } catch (const Error& error) {
    return record_failure(error.status(), error.what());
  } catch (const std::exception& error) {
    return record_failure(NG_RUNTIME_ERROR, error.what());
  }
}

template <class Value>
Value& result_slot(Value* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL; it must point to where the result goes");
  return *pointer;
}

Context read_context(const ng_context* context);
const Backend& backend_for(int32_t device);

// The entry points of an operation. read(args, reader) makes its problem.

ng_status query_workspace(auto read, const auto* args, int32_t device, size_t* bytes) noexcept {
  return guarded([&] {
    Reader reader;
    const auto problem = read(read_sized(args, "args"), reader);
    result_slot(bytes, "bytes") = backend_for(device).workspace_bytes(&problem);
  });
}

ng_status query_plans(auto read, const auto* args, int32_t device, const char** text) noexcept {
  return guarded([&] {
    Reader reader;
    const auto problem = read(read_sized(args, "args"), reader);
    result_slot(text, "text") = keep_lines(backend_for(device).plans(&problem));
  });
}

ng_status run(auto read, const auto* args, const ng_context* context) noexcept {
  return guarded([&] {
    const auto given = read_sized(args, "args");
    const Context where = read_context(context);
    Reader reader;
    const auto problem = read(given, reader);
    reader.check_memory(where);
    backend_for(where.device).run(&problem, where);
  });
}

}  // namespace ng::api
