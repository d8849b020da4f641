// 2:4 and blocks in int8 and e4m3: their conversions and their products, on each device.
#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/quantize.h"
#include "formats/semi_layout.h"
#include "on_device.h"

namespace nullskip::test {
namespace {

constexpr DType kE4m3 = DType::float8_e4m3fn;
constexpr DType kCodeTypes[] = {DType::int8, kE4m3};

class Codes : public OnDevice {
 protected:
  Context scratch() { return context_with(1 << 16); }

  MutableWeightView room_for(const Format& format) { return upload(Packed(format)); }

  MutableWeightView packed(const Matrix& dense, const Format& format) {
    const MutableWeightView weight = room_for(format);
    pack(upload(dense), weight, scratch());
    return weight;
  }

  MutableWeightView repacked(const WeightView& from, Layout layout, DType dtype) {
    Format format = from.format;
    std::tie(format.layout, format.dtype) = std::tie(layout, dtype);
    const MutableWeightView to = room_for(format);
    repack(from, to, scratch());
    return to;
  }

  Matrix dense_of(const WeightView& weight) {
    Matrix dense(weight.format.out, weight.format.in);
    const MutableMatrixView view = upload(dense);
    unpack(weight, view);
    download(view, dense);
    return dense;
  }

  // For a weight with a non-zero in each block of 16 x 16.
  static std::vector<Format> formats(DType dtype, std::int64_t out, std::int64_t in) {
    const std::int64_t blocks = ceil_div<std::int64_t>(out, 16) * ceil_div<std::int64_t>(in, 16);
    std::vector<Format> all;
    for (const Layout layout : kLayouts) {
      all.push_back({Pattern::semi, layout, dtype, out, in});
      all.push_back({Pattern::block, layout, dtype, out, in, {16, 16}, blocks});
    }
    return all;
  }
};

INSTANTIATE_TEST_SUITE_P(All, Codes, testing::ValuesIn(devices()), device_name);

// By the definition: each row as its codes times its scale.
std::vector<float> quantized_rows(const Matrix& dense, DType dtype) {
  const MatrixView view = dense.view();
  const Matrix code(1, 1, dtype);
  std::vector<float> values;
  for (std::int64_t row = 0; row < view.rows; ++row) {
    std::uint32_t largest = 0;
    for (std::int64_t i = 0; i < view.cols; ++i) largest = std::max(largest, magnitude_bits(dense.at(row, i)));
    const Quantizer quantizer(largest, dtype);
    for (std::int64_t i = 0; i < view.cols; ++i) {
      code.set(0, 0, dense.at(row, i) * quantizer.factor());
      values.push_back(code.at(0, 0) * quantizer.scale());
    }
  }
  return values;
}

TEST_P(Codes, PackingQuantizesEachRow) {
  const Matrix dense = Matrix(67, 650, DType::float16, Strides::transposed).normal(1).pruned();
  for (int column = 0; column < 650; ++column) dense.set(5, column, -0.0F);
  dense.set(5, 649, -300);
  for (const DType dtype : kCodeTypes) {
    for (const Format& format : formats(dtype, 67, 650)) {
      const WeightView weight = packed(dense, format);
      validate(weight, scratch());
      EXPECT_EQ(dense_of(weight).values(), quantized_rows(dense, dtype)) << dtype << ", " << format.layout;
    }
  }
}

TEST_P(Codes, RepackingGivesTheBytesThatPackingDoes) {
  const Matrix dense = Matrix(67, 70).normal(1).pruned();
  for (const auto& [dtype, other] : {std::pair{DType::int8, kE4m3}, {kE4m3, DType::int8}}) {
    for (Format format : formats(dtype, 67, 70)) {
      const WeightView codes = packed(dense, format);
      format.dtype = DType::float32;
      const WeightView floats = packed(dense, format);
      for (const Layout layout : kLayouts) {
        EXPECT_EQ(bytes_of(repacked(repacked(floats, layout, dtype), format.layout, dtype)), bytes_of(codes));
        const Matrix values = dense_of(codes);
        EXPECT_EQ(dense_of(repacked(codes, layout, DType::float32)).values(), values.values());
        EXPECT_EQ(dense_of(repacked(codes, layout, other)).values(), quantized_rows(values, other));
      }
    }
  }
}

TEST_P(Codes, ThePortable2To4LayoutEndsWithItsScales) {
  const Matrix codes = Matrix(1, 4, DType::int8).filled([] { return 0; });
  codes.set(0, 1, -128);
  codes.set(0, 3, 127);
  const MutableWeightView weight = room_for({Pattern::semi, Layout::portable, DType::int8, 1, 4});
  pack_codes(upload(codes), upload(row_of({-2})), weight, scratch());
  const std::uint8_t expected[] = {0x80, 0x7F, 0, 0, 0, 0, 0, 0, 0x4D, 0x44, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xC0};
  EXPECT_TRUE(std::ranges::equal(bytes_of(weight), std::as_bytes(std::span(expected))));
  EXPECT_EQ(dense_of(weight).values(), (std::vector<float>{0, 256, 0, -254}));
}

TEST_P(Codes, RowsWithoutInputsStillHaveScales) {
  const MutableWeightView weight = room_for({Pattern::semi, Layout::cuda, kE4m3, 2, 0});
  const MatrixView codes = upload(Matrix(2, 0, kE4m3));
  pack_codes(codes, upload(row_of({3, 4})), weight, scratch());
  EXPECT_EQ(bytes_of(repacked(weight, Layout::portable, kE4m3)), row_of({3, 4}).bytes());
  EXPECT_TRUE(refuses(Status::invalid_value, "the scale of row 1 is not finite", [&] {
    pack_codes(codes, upload(row_of({3, NAN})), weight, scratch());
  }));
}

TEST_P(Codes, WhatIsNotFiniteIsRefused) {
  for (const DType source : {DType::float32, kE4m3}) {
    const Matrix dense = Matrix(2, 8, source).filled([] { return 0; });
    dense.set(1, 6, NAN);
    for (Format format : formats(kE4m3, 2, 8)) {
      EXPECT_TRUE(refuses(Status::invalid_value, "pack: the value at row 1, column 6 is not finite",
                          [&] { packed(dense, format); }));
      if (source == kE4m3) continue;
      format.dtype = DType::float16;
      EXPECT_TRUE(refuses(Status::invalid_value, "repack: the value at row 1, column 6 is not finite, so int8",
                          [&] { repacked(packed(dense, format), format.layout, DType::int8); }));
    }
  }
}

TEST_P(Codes, ValidateFindsDamageIn2To4) {
  const Matrix dense = Matrix(3, 12).normal(1).pruned();
  for (const Layout layout : kLayouts) {
    const semi::Geometry geometry({Pattern::semi, layout, kE4m3, 3, 12});
    const semi::StripAddress strip = geometry.locate(2, 0);
    for (const auto& [words, offset, count, byte] :
         {std::tuple{"the scale of row 1 is not finite", geometry.scales_at() + 4, 4, 0xFF},
          {"the value at row 2", strip.values, 1, 0x7F},
          {"non-zero at row 2, column 13, outside", strip.values + 7 * strip.slot_stride, 1, 0x01},
          {"places of row 2, columns 0-3 do not ascend", strip.places, 1, 0x40}}) {
      const Packed weight(dense, layout, kE4m3);
      std::memset(static_cast<std::byte*>(weight.view().data) + offset, byte, count);
      EXPECT_TRUE(refuses(Status::invalid_value, words, [&] { validate(upload(weight), scratch()); })) << layout;
    }
  }
}

TEST_P(Codes, AnOwningWeightTakesItsOptionsFromAFormat) {
  const MatrixView dense = upload(Matrix(20, 40).normal(1).pruned());
  for (Format format : formats(kE4m3, 20, 40)) {
    format.activations = kE4m3;
    format.fast_accum = true;
    Format wanted = format;
    wanted.out = wanted.in = wanted.blocks = 1;
    format.layout = native_layout(device().kind);
    const Weight weight(dense, wanted);
    EXPECT_EQ(weight.view().format, format);
    EXPECT_EQ(bytes_of(weight.view()), bytes_of(Weight(Weight(weight.view(), Device{}).view(), device()).view()));
  }
  EXPECT_TRUE(refuses(Status::invalid_value, "cannot quantize activations", [&] {
    const Weight weight(dense, {.pattern = Pattern::unstructured, .dtype = kE4m3, .activations = kE4m3});
  }));
}

TEST_P(Codes, ComputeAKnownProduct) {
  for (const DType dtype : kCodeTypes) {
    const Matrix codes = Matrix(1, 2, dtype).filled([] { return -12; });
    const Matrix x = Matrix(2, 2, dtype).filled([] { return -8; });
    for (const Format& format : formats(dtype, 1, 2)) {
      if (format.layout != native_layout(device().kind)) continue;
      const MutableWeightView weight = room_for(format);
      pack_codes(upload(codes), upload(row_of({0.5F})), weight, scratch());
      const auto result = [&](DType out_dtype, std::optional<float> out_scale) {
        const Matrix y(2, 1, out_dtype);
        const Epilogue epilogue{
            .bias = upload(row_of({4})), .x_scale = upload(row_of({1, -8})), .out_scale = out_scale};
        const Linear call{upload(x), weight, upload(y), epilogue};
        linear(call, context_with(plan(call).workspace_bytes));
        download(call.y, y);
        return y.values();
      };
      EXPECT_EQ(result(DType::float32, {}), (std::vector<float>{100, -764}));
      EXPECT_EQ(result(DType::int8, {}), (std::vector<float>{100, -128}));
      EXPECT_EQ(result(kE4m3, {}), (std::vector<float>{96, -448}));
      EXPECT_EQ(result(kE4m3, 4), (std::vector<float>{24, -192}));
    }
  }
}

}  // namespace
}  // namespace nullskip::test
