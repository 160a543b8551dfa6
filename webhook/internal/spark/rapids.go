package spark

import (
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/gpuslice/gpuslice/api/share"
)

// RAPIDS sizes its pool by fractions of the memory that it sees, which is the whole card at some
// enforcement levels and the share at others. So no fraction belongs in an application: the pod rules
// size the pool of each executor, and this file only warns of settings that would get in their way.
const (
	rapidsPlugin  = "com.nvidia.spark.SQLPlugin"
	allocFraction = "spark.rapids.memory.gpu.allocFraction"
	minFraction   = "spark.rapids.memory.gpu.minAllocFraction"
	maxFraction   = "spark.rapids.memory.gpu.maxAllocFraction"
	poolReserve   = "spark.rapids.memory.gpu.reserve"
	poolKind      = "spark.rapids.memory.gpu.pool"

	// smallCardMiB is the size of the smallest card that is common in clusters.
	smallCardMiB = 15 << 10
)

// checkPool warns of RAPIDS settings that may not fit the executors' share.
func (a *application) checkPool(s share.Share) {
	usesRAPIDS := len(a.confUnder("spark.rapids.")) > 0 || strings.Contains(a.conf["spark.plugins"], rapidsPlugin)
	if !usesRAPIDS || s.Cards == 0 {
		return
	}
	if s.Cards > 1 {
		a.warnf("RAPIDS uses one card an executor, and each executor has %d: ask for one", s.Cards)
	}
	if s.MemoryFraction.Of(1) == 1 {
		return
	}
	if strings.EqualFold(a.conf[poolKind], "none") {
		a.warnf("%s is NONE, so nothing keeps an executor inside its share: remove it", poolKind)
	}
	a.checkReserve(s)
	for _, key := range []string{allocFraction, maxFraction, minFraction} {
		if a.fraction(key) > 0 {
			a.warnf("%s may not fit the share, as that depends on the card and its enforcement level: remove it to have it sized", key)
		}
	}
}

func (a *application) checkReserve(s share.Share) {
	reserve := reserveMiB(a.conf[poolReserve])
	if mib := s.LimitOn(smallCardMiB).MemoryMiB; mib <= reserve {
		a.warnf("RAPIDS needs more than its reserve of %d MiB to start, and on a 16 GB card this share is %d MiB: raise the share", reserve, mib)
	}
}

// fraction returns the value of a setting, or 0 if it is missing or invalid.
func (a *application) fraction(key string) float64 {
	text, set := a.conf[key]
	if !set {
		return 0
	}
	value, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	if err != nil || math.IsNaN(value) || value < 0 || value > 1 {
		a.warnf("%s is %.20q, which RAPIDS will refuse: write a number from 0 to 1, or remove it", key, text)
		return 0
	}
	return value
}

var sparkSize = regexp.MustCompile(`^([0-9]{1,12})([kmg]?)b?$`)

// reserveMiB reads the pool's reserve as Spark writes sizes: in bytes, or with a binary unit, as in 640m.
func reserveMiB(text string) int64 {
	match := sparkSize.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text)))
	if match == nil {
		return share.ContextMiB
	}
	n, _ := strconv.ParseInt(match[1], 10, 64) // Twelve digits always fit.
	kib := map[string]int64{"": n >> 10, "k": n, "m": n << 10, "g": n << 20}[match[2]]
	return kib >> 10
}
