// What every entry point does where C meets C++: read sized structs, find the back end, catch errors.
#pragma once

#include <cstddef>
#include <exception>
#include <string>
#include <vector>

#include "core/backend.hpp"

namespace ng::api {

ng_status record_failure(ng_status status, const char* message) noexcept;

// Keeps `text` alive until this thread's next call.
const char* keep_text(std::string text);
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

void check_other_size(const void* start, size_t size, size_t known_size, const char* name);

// No struct has grown yet, so the first release's size is also the current one.
template <class Struct>
const Struct& read_sized(const Struct* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL; it is required");
  if (pointer->size != sizeof(Struct)) check_other_size(pointer, pointer->size, sizeof(Struct), name);
  return *pointer;
}

template <class Value>
Value& result_slot(Value* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL; it must point to where the result goes");
  return *pointer;
}

Context read_context(const ng_context* context);
Options read_options(const ng_options* options);
const Backend& backend_for(int32_t device);

// The entry points of an operation. A Call is made from an argument struct, which it checks as far as a query
// can. It has a `problem`, and check_memory(context) for the rest.

template <class Call, class Args, class Problem>
ng_status query_workspace(const Args* args, int32_t device, size_t* bytes,
                          size_t (Backend::*query)(const Problem&) const) noexcept {
  return guarded([&] {
    const Call call(read_sized(args, "args"));
    result_slot(bytes, "bytes") = (backend_for(device).*query)(call.problem);
  });
}

template <class Call, class Args, class Problem>
ng_status query_plans(const Args* args, int32_t device, const char** text,
                      std::vector<std::string> (Backend::*query)(const Problem&) const) noexcept {
  return guarded([&] {
    const Call call(read_sized(args, "args"));
    result_slot(text, "text") = keep_lines((backend_for(device).*query)(call.problem));
  });
}

template <class Call, class Args, class Problem>
ng_status run(const Args* args, const ng_context* context,
              void (Backend::*operation)(const Problem&, const Context&) const) noexcept {
  return guarded([&] {
    const Args& given = read_sized(args, "args");
    const Context where = read_context(context);
    const Call call(given);
    call.check_memory(where);
    (backend_for(where.device).*operation)(call.problem, where);
  });
}

}  // namespace ng::api
