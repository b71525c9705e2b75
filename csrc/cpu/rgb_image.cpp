#include "cpu/rgb_image.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

enum Adjustment { kBrightness, kContrast, kSaturation, kHue };

template <typename Transform>
void transform_pixels(const RgbImage image, Transform transform) {
  for (Index strip = 0; strip < image.strips; ++strip) {
    Rgb* pixels = image.strip(strip);
    for (Index x = 0; x < image.size; ++x) pixels[x] = transform(pixels[x]);
  }
}

// The padding rows add nothing, because brightness, saturation and hue leave them black.
float mean_grey(const RgbImage& image) {
  double sum = 0;
  for (Index strip = 0; strip < image.strips; ++strip) {
    Vec sums = {};
    for (Index x = 0; x < image.size; ++x) sums += image.strip(strip)[x].grey();
    sum += sum_lanes(sums);
  }
  return sum / (image.size * image.size);
}

Rgb blended(const Rgb& pixel, Vec other, float factor) {
  const Vec base = other * (1 - factor);
  return pixel.map([&](Vec v) { return clamped(v * factor + base); });
}

// The hue is in sixths of a turn, with red at 0, green at 2 and blue at 4.
Rgb shift_hue(const Rgb& pixel, float sixths) {
  const Vec red = pixel.red, green = pixel.green, blue = pixel.blue;
  const Vec value = max(red, max(green, blue)), chroma = value + max(-red, max(-green, -blue));
  const Vec green_or_blue_hue = green == value ? blue - red + 2 * chroma : red - green + 4 * chroma;
  const Vec hue =
      (red == value ? green - blue : green_or_blue_hue) / (chroma > 0 ? chroma : splat(1)) + sixths;
  return Rgb{hue, hue - 2, hue - 4}.map([&](Vec distance) {
    constexpr float kRounder = 3 << 22;  // adding and subtracting it rounds to an integer
    distance -= 6 * (distance * (1.0f / 6) + kRounder - kRounder);
    return value - chroma * clamped(max(distance, -distance) - 1);
  });
}

}  // namespace

void RgbImage::jitter(Index adjustment, float factor) const {
  if (factor == (adjustment == kHue ? 0 : 1)) return;
  if (adjustment == kBrightness || adjustment == kContrast) {
    const Vec base_level = splat(adjustment == kContrast ? mean_grey(*this) : 0);
    transform_pixels(*this, [=](Rgb pixel) { return blended(pixel, base_level, factor); });
  } else if (adjustment == kSaturation) {
    transform_pixels(*this, [=](Rgb pixel) { return blended(pixel, pixel.grey(), factor); });
  } else if (adjustment == kHue) {
    transform_pixels(*this, [=](Rgb pixel) { return shift_hue(pixel, 6 * factor); });
  }
}

void RgbImage::to_grey() const {
  transform_pixels(*this, [](Rgb pixel) { return Rgb{pixel.grey(), pixel.grey(), pixel.grey()}; });
}

}  // namespace tilefuse::TILEFUSE_ISA
