// The captured MADs of tests/vectors.
#pragma once

#include <fstream>
#include <iterator>
#include <sstream>

#include "mad/mad.hpp"
#include "mad/text.hpp"

namespace madtun {

struct Vector {
  std::vector<std::string> labels;  // The fields before the hex string.
  Mad mad;
};

inline std::vector<Vector> read_vectors(const std::string& name) {
  std::vector<Vector> vectors;
  std::ifstream file(MADTUN_SOURCE_DIR "/tests/vectors/" + name);
  for (std::string line; std::getline(file, line);) {
    if (line.empty() || line.front() == '#') continue;
    std::istringstream stream(line);
    std::vector<std::string> labels(std::istream_iterator<std::string>(stream), {});
    const Mad mad(parse_hex(labels.back()).value());
    labels.pop_back();
    vectors.push_back({labels, mad});
  }
  return vectors;
}

inline Mad get_captured_mad(const std::string& label, const std::string& direction) {
  for (const Vector& vector : read_vectors("real-mads.txt")) {
    if (vector.labels == std::vector{label, direction}) return vector.mad;
  }
  throw std::invalid_argument("no vector " + label);
}

}  // namespace madtun
