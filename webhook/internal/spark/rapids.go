package spark

import (
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/gpuslice/gpuslice/api/share"
)

// RAPIDS sizes its pool as allocFraction of the card's free memory. It refuses to
// start if the pool is under minAllocFraction or over maxAllocFraction of the card's
// total. It then stays the reserve below that maximum, which leaves room for the
// CUDA context.
const (
	rapidsPlugin  = "com.nvidia.spark.SQLPlugin"
	allocFraction = "spark.rapids.memory.gpu.allocFraction"
	minFraction   = "spark.rapids.memory.gpu.minAllocFraction"
	maxFraction   = "spark.rapids.memory.gpu.maxAllocFraction"
	poolReserve   = "spark.rapids.memory.gpu.reserve"
	poolKind      = "spark.rapids.memory.gpu.pool"

	defaultReserveMiB = 640
	// smallCardMiB is the size of the smallest card that is common in clusters.
	smallCardMiB = 15 << 10
)

// sizePool fits the executors' RAPIDS pool to their share. What the user set stays.
func (a *application) sizePool(s share.Share) {
	usesRAPIDS := len(a.confUnder("spark.rapids.")) > 0 || strings.Contains(a.conf["spark.plugins"], rapidsPlugin)
	if !usesRAPIDS || s.Cards == 0 {
		return
	}
	if s.Cards > 1 {
		a.warnf("RAPIDS uses one card an executor, and each executor has %d: ask for one", s.Cards)
	}
	part := float64(s.MemoryFraction.Of(10_000)) / 10_000
	if part == 1 {
		return
	}
	if strings.EqualFold(a.conf[poolKind], "none") {
		a.warnf("%s is NONE, so nothing keeps an executor inside its share: remove it", poolKind)
	}
	a.checkReserve(s)
	if s.MemoryMiB > 0 {
		// The fraction of a share in MiB depends on the card, so the pod rules size the pool for each executor.
		for _, key := range []string{allocFraction, maxFraction, minFraction} {
			if a.fraction(key, 0) > 0 {
				a.warnf("%s may not fit a share of %d MiB, as that depends on the card: remove it to have it sized", key, s.MemoryMiB)
			}
		}
		return
	}

	most := a.fraction(maxFraction, part)
	alloc := a.fraction(allocFraction, min(part, most))
	least := a.fraction(minFraction, 0)
	a.defaultConf(maxFraction, most)
	a.defaultConf(allocFraction, alloc)
	a.defaultConf(minFraction, least)
	if most > part {
		a.warnf("%s is %g, so an executor can outgrow its share and be killed: write at most %g", maxFraction, most, part)
	}
	if alloc > most {
		a.warnf("%s is %g, so RAPIDS will refuse to start on an empty card: write at most %g", allocFraction, alloc, min(part, most))
	}
	// The last executor onto a card finds only its own share free.
	if least > alloc*part {
		a.warnf("%s is %g, so RAPIDS will refuse to start on a shared card: write 0", minFraction, least)
	}
}

func (a *application) checkReserve(s share.Share) {
	reserve := reserveMiB(a.conf[poolReserve])
	if mib := s.LimitOn(smallCardMiB).MemoryMiB; mib <= reserve {
		a.warnf("RAPIDS needs more than its reserve of %d MiB to start, and on a 16 GB card this share is %d MiB: raise the share", reserve, mib)
	}
}

// fraction returns the value of a setting, or unset if it is missing or invalid.
func (a *application) fraction(key string, unset float64) float64 {
	text, set := a.conf[key]
	if !set {
		return unset
	}
	value, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	if err != nil || math.IsNaN(value) || value < 0 || value > 1 {
		a.warnf("%s is %.20q, which RAPIDS will refuse: write a number from 0 to 1, or remove it", key, text)
		return unset
	}
	return value
}

func (a *application) defaultConf(key string, value float64) {
	if _, set := a.conf[key]; !set {
		text := strconv.FormatFloat(value, 'f', -1, 64)
		ensureMap(a.spec, "sparkConf")[key] = text
		a.changed("the RAPIDS pool must fit the share", "set %s to %s", key, text)
	}
}

var sparkSize = regexp.MustCompile(`^([0-9]{1,12})([kmg]?)b?$`)

// reserveMiB reads the pool's reserve as Spark writes sizes: in bytes, or with a binary unit, as in 640m.
func reserveMiB(text string) int64 {
	match := sparkSize.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if match == nil {
		return defaultReserveMiB
	}
	n, _ := strconv.ParseInt(match[1], 10, 64) // Twelve digits always fit.
	kib := map[string]int64{"": n >> 10, "k": n, "m": n << 10, "g": n << 20}[match[2]]
	return kib >> 10
}
