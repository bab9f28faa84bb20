#pragma once

#include <chrono>

namespace madtun {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;
using Milliseconds = std::chrono::milliseconds;
using namespace std::chrono_literals;

inline constexpr Time kNever = Time::max();

}  // namespace madtun
