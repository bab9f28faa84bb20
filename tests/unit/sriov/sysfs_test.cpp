// Cases that the VM's adapters cannot produce, on a fake sysfs tree.
#include "sriov/sysfs.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

namespace madtun {
namespace {

class Sysfs : public testing::Test {
 protected:
  ~Sysfs() override { std::filesystem::remove_all(root_); }

  void write_attribute(const std::filesystem::path& file, const std::string& line) {
    std::filesystem::create_directories((device_ / file).parent_path());
    std::ofstream(device_ / file) << line << '\n';
  }

  const std::filesystem::path root_ = testing::TempDir() + "sysfs-" + std::to_string(getpid());
  const std::filesystem::path device_ = root_ / "devices/0000:03:00.0";
};

TEST_F(Sysfs, FunctionIndexIsReadFromVirtfnLink) {
  write_attribute("sriov_numvfs", "2");
  std::filesystem::create_symlink("../0000:03:08.2", device_ / "virtfn0");
  std::filesystem::create_symlink("../0000:04:00.0", device_ / "virtfn1");
  const std::map<std::string, uint32_t> expected{{"0000:03:08.2", 0}, {"0000:04:00.0", 1}};
  EXPECT_EQ(list_virtual_functions(device_), expected);
}

TEST_F(Sysfs, IpoibChildInterfaceIsExcluded) {
  write_attribute("net/ib0/ifindex", "4");
  write_attribute("net/ib0/iflink", "4");
  write_attribute("net/ib0.8010/ifindex", "9");
  write_attribute("net/ib0.8010/iflink", "4");
  EXPECT_EQ(list_interfaces(device_), std::vector{4});
}

TEST_F(Sysfs, VfioVariantDriverIsNeverUnbound) {
  write_attribute("../../drivers/mlx5_vfio_pci/unbind", "");
  write_attribute("../../drivers/mlx5_vfio_pci/bind", "");
  EXPECT_THROW(rebind_driver(device_, "mlx5_vfio_pci"), std::runtime_error);
  EXPECT_EQ(std::filesystem::file_size(root_ / "drivers/mlx5_vfio_pci/unbind"), 1);
}

}  // namespace
}  // namespace madtun
