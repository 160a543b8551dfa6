package mutate

import (
	"fmt"
	"regexp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

const (
	// SparkOperatorLabel is on the pods of kubeflow's Spark operator.
	SparkOperatorLabel = "sparkoperator.k8s.io/launched-by-spark-operator"
	// SparkApplicationEnv is set in Spark's own container, whatever a template has named it.
	SparkApplicationEnv = "SPARK_APPLICATION_ID"

	// rapidsProperty is the prefix of a Java option that sets one executor's RAPIDS
	// pool. Spark passes settings with this prefix to the plugin as defaults: the
	// user's own settings, which come from the driver, override them.
	rapidsProperty = "-Dspark.plugins.internal.conf.com.nvidia.spark.SQLPlugin.spark.rapids.memory.gpu."
	// firstRAPIDSOption numbers our options well past Spark's own.
	firstRAPIDSOption = 9000
)

var envReference = regexp.MustCompile(`\$\(([^()]+)\)`)

func isSparkContainer(c *container) bool {
	return slices.Contains(sparkContainers, c.Name) || hasEnv(c.Env, SparkApplicationEnv)
}

// mutateSparkPod applies the rules that are for Spark's pods alone.
func (m *mutator) mutateSparkPod() {
	role := m.pod.Labels[sparkRoleLabel]
	if role == "" {
		return
	}
	i := slices.IndexFunc(m.containers, isSparkContainer)
	if i < 0 {
		return
	}
	own := m.containers[i]
	if m.pod.Labels[SparkOperatorLabel] == "true" {
		m.dropDuplicates(own)
	}
	if role == "executor" && own.requested.Cards > 0 && own.requested.MemoryFraction != percent(100) {
		m.sizeRAPIDSPool(own)
	}
}

// dropDuplicates removes the items that the operator's webhook added although the template already had them.
func (m *mutator) dropDuplicates(c *container) {
	spec := &m.pod.Spec
	count := func() int { return len(spec.Tolerations) + len(spec.HostAliases) + len(c.EnvFrom) + len(c.Env) }
	before := count()
	spec.Tolerations = deduplicate(spec.Tolerations)
	spec.HostAliases = deduplicate(spec.HostAliases)
	c.EnvFrom = deduplicate(c.EnvFrom)
	c.Env = deduplicateEnv(c.Env)
	if count() < before {
		m.Changes = append(m.Changes, Change{
			What: "removed doubled tolerations, variables and host aliases", Cause: "the Spark operator's webhook added them again", Optional: true,
		})
	}
}

// deduplicate keeps the last of equal items, which is the one that takes effect.
func deduplicate[T any](items []T) []T {
	var kept []T
	later := sets.New[string]()
	for _, item := range slices.Backward(items) {
		if text := asJSON(item); !later.Has(text) {
			later.Insert(text)
			kept = append(kept, item)
		}
	}
	slices.Reverse(kept)
	return kept
}

// deduplicateEnv is deduplicate for variables. It also keeps an earlier copy if a variable between the two copies refers to it.
func deduplicateEnv(env []corev1.EnvVar) []corev1.EnvVar {
	var kept []corev1.EnvVar
	later := map[string]sets.Set[string]{}
	for _, variable := range slices.Backward(env) {
		if later[variable.Name] == nil {
			later[variable.Name] = sets.New[string]()
		}
		text := asJSON(variable)
		if later[variable.Name].Has(text) {
			continue
		}
		later[variable.Name].Insert(text)
		kept = append(kept, variable)
		for _, reference := range envReference.FindAllStringSubmatch(variable.Value, -1) {
			delete(later, reference[1])
		}
	}
	slices.Reverse(kept)
	return kept
}

// sizeRAPIDSPool gives RAPIDS defaults that fit the share on whichever card the
// executor gets. Spark's entrypoint passes each SPARK_JAVA_OPT_ variable to
// Java, and without the plugin they do nothing. The fraction already leaves
// the room for the CUDA context that RAPIDS' reserve is for.
func (m *mutator) sizeRAPIDSPool(c *container) {
	const part = "$(" + memoryFractionEnv + ")"
	had := len(c.Env)
	for i, setting := range []string{"allocFraction=" + part, "maxAllocFraction=" + part, "minAllocFraction=0", "reserve=0"} {
		if name := fmt.Sprint("SPARK_JAVA_OPT_", firstRAPIDSOption+i); !hasEnv(c.Env, name) {
			c.Env = append(c.Env, corev1.EnvVar{Name: name, Value: rapidsProperty + setting})
		}
	}
	if len(c.Env) > had {
		m.change("it is a Spark executor with a share", "container %s: sized the RAPIDS pool, should it have one", c.Name)
	}
}
