// Plans as text: a name, then field=value words. A forced plan may leave fields out; they are chosen to suit.
#pragma once

#include <algorithm>
#include <charconv>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.hpp"

namespace ng::plan {

inline constexpr int kOpen = -1;  // a field that is still to be chosen

inline void choose(int& field, int value) {
  if (field == kOpen) field = value;
}

// A Plan has a kName, and fields() that returns an array of these.
template <class Plan>
struct Field {
  std::string_view name;
  int Plan::*member;
  int least, most;
  std::string_view former_name{};  // that a release printed, and so still accepted
};

inline std::string_view first_word(std::string_view text) { return text.substr(0, text.find(' ')); }

template <class Plan>
std::string print(const Plan& plan) {
  std::string text(Plan::kName);
  for (const auto& field : Plan::fields()) text += concat(' ', field.name, '=', plan.*field.member);
  return text;
}

// Skips the name, which the caller has checked.
template <class Plan>
Plan parse(std::string_view text) {
  static constexpr auto kFields = Plan::fields();
  Plan plan;
  for (std::string_view rest = text; rest.size() > first_word(rest).size();) {
    rest.remove_prefix(first_word(rest).size() + 1);
    const std::string_view word = first_word(rest);
    const std::string_view name = word.substr(0, word.find('='));
    const auto* field = std::find_if(kFields.begin(), kFields.end(),
                                     [&](const auto& f) { return f.name == name || f.former_name == name; });
    require(field != kFields.end() && !name.empty() && name != word, "options.plan is \"", text, "\"; \"",
            word, "\" must be field=value, for a field of ", Plan::kName);
    int& value = plan.*field->member;
    const char* end = word.data() + word.size();
    const auto parsed = std::from_chars(word.data() + name.size() + 1, end, value);
    require(parsed.ec == std::errc{} && parsed.ptr == end && value >= field->least && value <= field->most,
            "options.plan has ", word, "; it must be from ", field->least, " to ", field->most);
  }
  return plan;
}

// options.plan, for a call that has one kind of plan. Without it, every field is open.
template <class Plan>
Plan parse_forced(std::string_view text) {
  require(text.empty() || first_word(text) == Plan::kName, "options.plan is \"", text,
          "\"; a plan for this call and GPU starts with ", Plan::kName);
  return parse<Plan>(text);
}

// `obstacle` is the rule that the forced plan breaks, or null.
inline void require_serves(std::string_view text, const char* obstacle) {
  require(obstacle == nullptr, "options.plan is \"", text, "\", which cannot serve this call: ", obstacle);
}

inline void add_once(std::vector<std::string>& plans, const std::string& text) {
  if (std::find(plans.begin(), plans.end(), text) == plans.end()) plans.push_back(text);
}

// "16|32|64", without the zeros that pad `values`.
template <class Values>
std::string either(const Values& values) {
  std::string text;
  for (const int value : values) text += value == 0 ? "" : concat(text.empty() ? "" : "|", value);
  return text;
}

}  // namespace ng::plan
