// The guest libraries, preloaded into a musl program. Their C++ runtime was built for glibc, and
// can fail at run time although every import resolves: when it starts a thread, or formats an
// errno.
#include <gtest/gtest.h>

#include <cstdio>
#include <filesystem>

#include "tests/unit/guest/fake_service.hpp"

namespace madtun {
namespace {

// Returns the command's standard output and standard error, and fails the test unless it exits
// with 0.
std::string run_shell_command(const std::string& command) {
  FILE* const pipe = popen(("exec 2>&1; " + command).c_str(), "r");
  std::string output;
  for (int byte = 0; (byte = std::fgetc(pipe)) != EOF;) output += static_cast<char>(byte);
  EXPECT_EQ(pclose(pipe), 0) << command << '\n' << output;
  return output;
}

class MuslTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(directory.data()), nullptr);
    socket_path = directory + "/socket";
    compile("musl_program.c", "-o program");
    compile("musl_verbs.c", "-shared -fPIC -o libibverbs.so.1");
  }
  void TearDown() override { std::filesystem::remove_all(directory); }

  void compile(const std::string& source, const std::string& options) const {
    run_shell_command("cd '" + directory + "' && musl-gcc " + options +
                      " '" MADTUN_SOURCE_DIR "/tests/unit/guest/" + source + "'");
  }
  std::string run_program(const std::string& library_name) const {
    return run_shell_command("cd '" + directory +
                             "' && MADTUN_DEBUG=1 MADTUN_SOCKET=socket "
                             "LD_LIBRARY_PATH=. LD_PRELOAD='" MADTUN_PRELOAD "' ./program " +
                             library_name);
  }

  std::string directory = testing::TempDir() + "madtun-XXXXXX";
  std::string socket_path;
};

TEST_F(MuslTest, LibrariesWithoutServicePrintSystemError) {
  const std::string message = "madtun: cannot reach the VF at socket: No such file or directory\n";
  EXPECT_EQ(run_program("umad"), message + "device: none\nthreads: 1\n");
  EXPECT_EQ(run_program("rdmacm"), message + "open: No such device\nthreads: 1\n");
}

TEST_F(MuslTest, LibrariesWithServiceStartBackgroundThread) {
  FakeService::State state{.port = {{.link_layer = LinkLayer::ethernet}}};
  state.port.physical = PhysicalPort{Guid(UINT64_MAX), 1};
  const FakeService service(socket_path, std::move(state));
  EXPECT_EQ(run_program("umad"), "device: madtun0\nthreads: 2\n");
  EXPECT_EQ(run_program("rdmacm"), "open: ok\nthreads: 2\n");
}

}  // namespace
}  // namespace madtun
