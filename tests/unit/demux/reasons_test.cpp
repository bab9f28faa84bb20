#include <gtest/gtest.h>

#include <fstream>

#include "demux/verdict.hpp"

namespace madtun {
namespace {

TEST(Reasons, DocumentedTableMatchesDefinitions) {
  std::string expected;
  for (size_t value = 1; value < static_cast<size_t>(Reason::count); ++value) {
    const ReasonInfo& text = get_reason_info(static_cast<Reason>(value));
    expected.append("| `").append(text.name).append("` | ").append(text.meaning).append(" | ");
    expected.append(text.remedy.empty() ? "-" : text.remedy).append(" |\n");
  }
  std::string documented;
  std::ifstream manual(MADTUN_SOURCE_DIR "/docs/reference/drop-reasons.md");
  bool in_section = false;
  for (std::string line; std::getline(manual, line);) {
    if (line.starts_with("## ")) in_section = line == "## Reasons";
    if (in_section && line.starts_with("| `")) documented += line + "\n";
  }
  EXPECT_EQ(documented, expected);
}

TEST(Actions, FirstAndLastEnumeratorsMapToTheirNames) {
  EXPECT_EQ(get_name(Action::forward), "forward");
  EXPECT_EQ(get_name(Action::defer), "defer");
}

}  // namespace
}  // namespace madtun
