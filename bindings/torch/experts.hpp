// A layer's experts, among an op's arguments. They come in three runs: weights, settings and extras.
#pragma once

#include "planned.hpp"

namespace ng::binding {

using HeldExperts = PlannedCall::HeldExperts;

// `prefix` starts each name. The weights of optional experts have defaults.
std::string weights_schema(const std::string& prefix = "", bool optional = false);
std::string settings_schema(const std::string& prefix = "");
std::string extras_schema(const std::string& prefix = "");

void take_weights(HeldExperts& experts, PlannedCall& call);
void take_optional_weights(HeldExperts& experts, PlannedCall& call);
// Returns the tokens' static scale, for add_token_scale.
OptionalTensor take_settings(HeldExperts& experts, PlannedCall& call);
void add_token_scale(HeldExperts& experts, PlannedCall& call, OptionalTensor scale);
void take_extras(HeldExperts& experts, PlannedCall& call);

}  // namespace ng::binding
