#include "server/transfer/enclosures.h"

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "proto/convert.h"

namespace ringfold {
namespace {

// Two rows of five tokens of one byte, of which producer 1 holds the middle two.
struct Offer {
  Offer() : all(2) {
    WriteTensorInfo({"q", DType::kUint8, {2, 5, 1, 1}}, *tensors.Add());
    WriteTensorInfo({"sinks", DType::kFloat32, {3}}, *tensors.Add());
    tensors[0].set_direct(true);
    for (const int token : {0, 1, 3, 5}) all[0].add_tokens(token);
    for (const int token : {1, 3}) all[1].add_tokens(token);
    for (const int producer : {0, 1}) {
      all[producer].add_tensors()->set_tensor("q");
      q(producer).set_data(producer == 0 ? "adeADE" : "bcBC");
    }
  }

  v1::Chunk& q(int producer) { return *all[producer].mutable_tensors(0); }
  std::optional<Enclosures> Open() const { return Enclosures::Open(tensors, format, all); }

  google::protobuf::RepeatedPtrField<v1::TensorInfo> tensors;
  v1::Format format;
  std::vector<v1::Enclosure> all;
};

TEST(Enclosures, JoinsInputsAndCutsResultsWhereverTheirChunksEnd) {
  const std::string whole = "abcdeABCDE";
  for (size_t cut = 1; cut < whole.size(); ++cut) {
    Enclosures opened = Offer().Open().value();
    EXPECT_EQ(opened.chunked_bytes(), 12);
    EXPECT_EQ(opened.TakeInput().value().data(), whole);
    EXPECT_FALSE(opened.TakeInput());

    v1::ResultHeader header;
    WriteTensorInfo({"out", DType::kUint8, {2, 5, 1, 1}}, *header.add_tensors());
    WriteTensorInfo({"dsinks", DType::kFloat32, {3}}, *header.add_tensors());
    ASSERT_TRUE(opened.Expect(header).ok());
    for (const int producer : {0, 1}) {
      EXPECT_EQ(opened.HeaderFor(producer).tensors_size(), 2 - producer);
      EXPECT_EQ(opened.HeaderFor(producer).tensors(0).shape(1), 3 - producer);
      std::string own;
      for (const size_t offset : {size_t{0}, cut}) {
        v1::Chunk chunk;
        chunk.set_tensor("out");
        chunk.set_offset(static_cast<int64_t>(offset));
        chunk.set_data(offset == 0 ? whole.substr(0, cut) : whole.substr(cut));
        const v1::Chunk part = opened.PartFor(producer, chunk);
        EXPECT_EQ(part.offset(), own.size());
        own += std::string(part.data());
      }
      EXPECT_EQ(own, Offer().q(producer).data());
    }
  }
}

TEST(Enclosures, GoUnusedUnlessTheyAreExactlyTheDirectInputs) {
  const std::vector<std::function<void(Offer&)>> faults = {
      [](Offer& x) { x.all[1].Clear(); },
      [](Offer& x) { x.all[1].add_tokens(4); },
      [](Offer& x) { x.all[1].add_kv_tokens(0); },
      [](Offer& x) { x.all[1].clear_tensors(); },
      [](Offer& x) { x.all[1].add_tensors(); },
      [](Offer& x) { x.q(1).set_data("bcB"); },
      [](Offer& x) { x.q(1).set_tensor("k"); },
      [](Offer& x) { x.q(1).set_offset(1); },
      [](Offer& x) { x.tensors[0].set_direct(false); },
      [](Offer& x) { x.tensors[1].set_direct(true); },
      [](Offer& x) { x.tensors[0].set_shape(0, int64_t{1} << 40); },
      [](Offer& x) { x.tensors[0].mutable_shape()->Truncate(2); },
      [](Offer& x) { x.format.set_layout(v1::LAYOUT_BHSD); },
      [](Offer& x) { x.format.set_lse_layout(v1::LSE_LAYOUT_PADDED); }};
  for (size_t i = 0; i < faults.size(); ++i) {
    Offer offer;
    faults[i](offer);
    EXPECT_FALSE(offer.Open()) << i;
  }
}

TEST(Enclosures, GoUnusedWithAnyWrongBound) {
  std::mt19937_64 random(0);
  for (int round = 0; round < 2000; ++round) {
    Offer offer;
    auto& bounds = *offer.all[random() % 2].mutable_tokens();
    int64_t& bound = bounds[static_cast<int>(random() % bounds.size())];
    const int64_t other = static_cast<int64_t>(random()) >> random() % 64;
    if (std::exchange(bound, other) != other) {
      EXPECT_FALSE(offer.Open()) << other;
    }
  }
}

}  // namespace
}  // namespace ringfold
