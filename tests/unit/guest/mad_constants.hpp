#pragma once

#include "mad/mad.hpp"

namespace madtun {

inline constexpr uint8_t kSa = UMAD_CLASS_SUBN_ADM, kGet = UMAD_METHOD_GET, kSet = UMAD_METHOD_SET;

}  // namespace madtun
