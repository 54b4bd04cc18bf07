#include "server/group/slab_store.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "gtest/gtest.h"

namespace ringfold {
namespace {

absl::Status PutFileOfSize(const SlabFiles& files, int64_t key, int64_t size) {
  const Descriptor file(memfd_create("pages", MFD_CLOEXEC));
  EXPECT_EQ(ftruncate(file.get(), size), 0);
  return files.Put(key, file.get());
}

using Sizes = std::map<int64_t, int64_t>;

std::pair<std::string, Sizes> Open(const SlabFiles& files) {
  Sizes sizes;
  const std::string name = files
                               .Open([&](int64_t key, const Descriptor& file) {
                                 sizes[key] = lseek(file.get(), 0, SEEK_END);
                                 return absl::OkStatus();
                               })
                               .value();
  return {name, sizes};
}

TEST(SlabStoreTest, TheNextWorkerFindsTheFilesAndTheName) {
  SlabStore store;
  const SlabFiles first(store.Connect());
  const std::string name = Open(first).first;
  for (const int64_t key : {0, 7, 9})
    ASSERT_EQ(PutFileOfSize(first, key, key + 1), absl::OkStatus());
  ASSERT_EQ(first.Put(7, -1), absl::OkStatus());

  EXPECT_EQ(Open(SlabFiles(store.Connect())), std::pair(name, Sizes{{0, 1}, {9, 10}}));
  EXPECT_TRUE(absl::IsUnavailable(first.Put(0, -1)));
}

TEST(SlabStoreTest, ASlabThatCannotBeOpenedWholeGetsANewName) {
  SlabStore store;
  const SlabFiles files(store.Connect());
  const std::string name = Open(files).first;
  for (const int64_t key : {0, 1}) ASSERT_EQ(PutFileOfSize(files, key, 1), absl::OkStatus());
  const std::string next =
      files.Open([](int64_t, const Descriptor&) { return absl::InternalError("no"); }).value();
  EXPECT_NE(next, name);
  EXPECT_EQ(Open(files), std::pair(next, Sizes()));
}

TEST(SlabStoreTest, AFileThatTheStoreHasNoRoomForIsRefused) {
  SlabStore store;
  const SlabFiles files(store.Connect());
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit none{0, limit.rlim_max};
  setrlimit(RLIMIT_NOFILE, &none);
  const absl::Status status = files.Put(0, STDERR_FILENO);
  setrlimit(RLIMIT_NOFILE, &limit);
  EXPECT_TRUE(absl::IsResourceExhausted(status)) << status;
}

}  // namespace
}  // namespace ringfold
